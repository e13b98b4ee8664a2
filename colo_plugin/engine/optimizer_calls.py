"""Calls the user's optimizer on other tensors than its parameters, and more than once in a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from colo_plugin.params.patches import Patches

STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
Group = dict[str, Any]


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """Itself, and the optimizers that it wraps, as one that puts AdamW beside Muon does."""
    parts = [optimizer]
    for part in parts:
        for value in vars(part).values():
            inside = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            parts += [each for each in inside if isinstance(each, Optimizer) and each not in parts]
    return parts


def groups_of(optimizer: Optimizer) -> list[Group]:
    return list({id(group): group for part in parts_of(optimizer) for group in part.param_groups}.values())


def marks_of(parameter: torch.Tensor) -> dict[str, Any]:
    """What a script has noted on a parameter for its optimizer to read, such as `p.use_muon`."""
    return {name: value for name, value in vars(parameter).items() if isinstance(value, int | float | str)}


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: Mapping[torch.Tensor, torch.Tensor], state: Any) -> Iterator[None]:
    """Inside it, the groups hold only these stand-ins, each in its parameter's place."""
    with Patches() as patches:
        for group in groups_of(optimizer):
            lists = {key: group[key] for key in ("params", "param_names") if key in group}
            patches.on_undo(lambda group=group, lists=lists: group.update(lists))  # type: ignore[misc]
            kept = [index for index, parameter in enumerate(group["params"]) if parameter in stand_ins]
            group.update({key: [values[index] for index in kept] for key, values in lists.items()})
            group["params"] = [stand_ins[parameter] for parameter in group["params"]]
        for part in parts_of(optimizer):
            if part.state is optimizer.state and part is not optimizer:
                patches.set(part, "state", state)
        patches.set(optimizer, "state", state)
        for name in STEP_HOOKS:  # they run once a step, on the model's own parameters
            patches.set(optimizer, name, {})
        yield


class Counters:
    """The numbers in an optimizer's groups and attributes as a step begins. Each call of that step starts from them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.holders = [*groups_of(optimizer), *map(vars, parts_of(optimizer))]
        self.first = [self._numbers(holder) for holder in self.holders]
        self.values = {
            value: value.clone() for numbers in self.first for value in filter(torch.is_tensor, numbers.values())
        }

    @staticmethod
    def _numbers(holder: dict[str, Any]) -> dict[str, Any]:
        def is_number(value: Any) -> bool:
            return value.numel() == 1 if torch.is_tensor(value) else isinstance(value, int | float | None)

        return {key: value for key, value in holder.items() if is_number(value)}

    def rewind(self) -> None:
        for holder, first in zip(self.holders, self.first, strict=True):
            for key in self._numbers(holder).keys() - first.keys():
                del holder[key]
            holder.update(first)
        for tensor, value in self.values.items():
            tensor.detach().copy_(value)
