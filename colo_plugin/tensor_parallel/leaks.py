"""Finds out whether a block keeps anything that it computes from its input, such as a loss or a running statistic.

On a rank's own heads, features or tokens, it would keep that of a shard.
"""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from colo_plugin.params.prober import first_tensor
from colo_plugin.params.slots import Forward
from colo_plugin.tensor.operations import is_in_place, operation_name
from colo_plugin.tensor_parallel.precision import fresh

_TO_PYTHON = {"item", "tolist", "numpy", "float", "int"}


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class LeakTracer(TorchFunctionMode):
    """Follows a block's input through its operations. What is still in memory after the call, the block has kept."""

    def __init__(self) -> None:
        super().__init__()
        self.derived: WeakSet[torch.UntypedStorage] = WeakSet()
        self.has_read_number = False
        self.is_paused = False

    def leaks(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        self._run(forward, args, kwargs)
        if self.derived:
            gc.collect()
        return self.has_read_number or bool(self.derived)

    def _run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # What a block puts in a mapping that it was given goes to later layers, and the whole graph shows that.
        def own(value: Any) -> Any:
            return copy.copy(value) if isinstance(value, Mapping) else fresh(value, upcasts=False)

        args, kwargs = tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}
        self.derived.update(_storages(first_tensor((args, kwargs.get("hidden_states"), kwargs))))
        with self:
            forward(*args, **kwargs)

    def skipping(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for an inner block that may keep what it likes. It gets and gives copies."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            named = {name: fresh(value, upcasts=False) for name, value in kwargs.items()}
            output = fresh(forward(*fresh(args, upcasts=False), **named), upcasts=False)
            self.derived.update(_storages(first_tensor(output)))
            return output
        finally:
            self.is_paused = was_paused

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = [] if self.is_paused else _storages((args, kwargs))
        if any(storage in self.derived for storage in given):
            name = operation_name(func)
            self.has_read_number |= name in _TO_PYTHON and not isinstance(result, torch.Tensor)
            if is_in_place(func) or name == "setitem":
                self.derived.update(_storages(args[:1]))
            self.derived.update(storage for storage in _storages(result) if storage not in given)
        return result
