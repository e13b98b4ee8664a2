"""What a module's own attributes give once its parameters are managed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from colo_plugin.config import Refusal
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.slots import call_uncompiled

Reader = Callable[[ManagedParam], torch.Tensor]


class ParameterView(dict[str, Any]):
    """A module's `_parameters`. While the model runs, `module.weight` gives what `reader` makes of it."""

    def __init__(self, parameters: Mapping[str, Any], params: Mapping[str, ManagedParam], reader: Reader) -> None:
        super().__init__(parameters)
        self.adopted = params
        self.params = params  # those that the script has not taken away
        self.reader = reader

    def __getitem__(self, name: str) -> Any:
        if is_dynamo_compiling():
            return call_uncompiled(self.__getitem__, name)
        param = self.params.get(name)
        return self.reader(param) if param and param.context.is_running else super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.params and value is not self.params[name].public:
            self._let_go(name, "replaced")
        elif name in self.adopted and value is self.adopted[name].public:  # as after `functional_call`
            self.params = {**self.params, name: self.adopted[name]}
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in self.params:
            self._let_go(name, "removed")
        super().__delitem__(name)

    def _let_go(self, name: str, how: str) -> None:
        """The module then computes with whatever takes the weight's place, by its own forward."""
        param = self.params[name]
        if param.is_sharded or param.context.tp.size > 1:
            raise Refusal(
                f"{param.spec.name} is sharded, so it cannot be {how} now. Copy new values into it, or inside "
                "`with colo_plugin.gathered(model):` edit it. Prune or reparametrize before the model is prepared."
            )
        self.params = {key: value for key, value in self.params.items() if key != name}


def params_of(module: nn.Module) -> Mapping[str, ManagedParam]:
    """A module's own managed parameters, by attribute."""
    return getattr(module._parameters, "params", {})


def params_within(module: nn.Module) -> list[ManagedParam]:
    return [param for member in module.modules() for param in params_of(member).values()]
