"""A copy of the user's optimizer over dummy tensors, to test its behaviour without touching the real one."""

from __future__ import annotations

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from colo_plugin.engine.optimizer_calls import groups_of, parts_of
from colo_plugin.params.public import PublicParameter
from colo_plugin.tensor.flat_shard import whole_shape

Probes = Mapping[torch.Tensor, Sequence[torch.Tensor]]  # what the twin has in each parameter's place
_CONTAINERS = (list, tuple, set, frozenset, dict, defaultdict, OrderedDict)
_PATCHED = ("step", "train", "eval")  # on the instance, where they lead to the real optimizer
_LEAST_LR = 0.01  # a warm-up starts at zero, which would hide every term that it multiplies


def refuse_collective(operation: Any) -> None:
    """In a trial all ranks have the same tensors, but in a real step each has its own."""
    if "c10d" in operation.namespace:
        raise RuntimeError("it communicates with other ranks in its step")


def make_twin(optimizer: Optimizer, probes: Probes, shares_state: bool = False) -> Optimizer:
    """It has the real settings, including those that `defaults` lacks, and is in training mode.

    An attribute that refers to the real parameters is left out, so a step that depends on one fails. It would not
    recognise their stand-ins either.
    """
    parts = parts_of(optimizer)
    twins: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    real = {id(parameter) for group in groups_of(optimizer) for parameter in group["params"]}
    for group in groups_of(optimizer):
        twins[id(group)] = _twin_group(group, probes)
    for part in parts:
        state = twins.setdefault(id(optimizer.state if shares_state else part.state), defaultdict(dict))
        for parameter in (each for each in probes if each in part.state):
            for probe in probes[parameter]:
                state[probe].update(_first_state(part.state[parameter], parameter, probe))
        attributes = vars(twins[id(part)])
        attributes["state"] = state
        for name, value in vars(part).items():
            if "_hooks" in name:
                attributes[name] = OrderedDict()
            elif name not in ("state", *_PATCHED) and not _refers_to(value, real, twins):
                attributes[name] = _copied(value, twins, copies_objects=True)
    twin = twins[id(optimizer)]
    if callable(train := getattr(twin, "train", None)):
        train()
    return twin


def _twin_group(group: dict[str, Any], probes: Probes) -> dict[str, Any]:
    twin = {key: _copied(value, {}, copies_objects=True) for key, value in group.items() if key != "params"}
    twin["params"] = [probe for parameter in group["params"] for probe in probes.get(parameter, ())]
    if "param_names" in group:
        named = zip(group["param_names"], group["params"], strict=True)
        twin["param_names"] = [name for name, parameter in named for _ in probes.get(parameter, ())]
    if isinstance(lr := group.get("lr"), int | float | torch.Tensor) and lr < _LEAST_LR:
        twin["lr"] = torch.full_like(lr, _LEAST_LR) if isinstance(lr, torch.Tensor) else _LEAST_LR
    # These choose kernels, by the device.
    return twin | {key: False for key in ("fused", "foreach", "capturable") if key in group}


def _first_state(entries: Mapping[str, Any], parameter: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
    """A constructor may have made state. Where that cannot be fitted to the probe, only its flags are kept."""
    state = {}
    for key, value in entries.items():
        if isinstance(value, int | float | str | None) or (torch.is_tensor(value) and not value.dim()):
            state[key] = _copied(value, {})
        elif torch.is_tensor(value) and whole_shape(value) == whole_shape(parameter):
            state[key] = torch.zeros_like(probe)
        else:
            return {key: value for key, value in entries.items() if isinstance(value, bool | str)}
    return state


def _refers_to(value: Any, parameters: set[int], twins: dict[int, Any]) -> bool:
    if id(value) in twins:
        return False
    if type(value) in _CONTAINERS:
        inside = [*value, *value.values()] if isinstance(value, dict) else value
        return any(_refers_to(each, parameters, twins) for each in inside)
    return isinstance(value, torch.nn.Module) or (value if type(value) is int else id(value)) in parameters


def _copied(value: Any, twins: dict[int, Any], copies_objects: bool = False) -> Any:
    """Deep for containers, tensors and generators."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if isinstance(value, PublicParameter):  # a helper may list the model's weights
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, random.Random | torch.Generator):
        return copy.deepcopy(value)
    if type(value) not in _CONTAINERS:
        return _copied_object(value, twins) if copies_objects else value
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _copied(each, twins, copies_objects) for key, each in value.items()})
        return result
    return type(value)(_copied(each, twins, copies_objects) for each in value)


def _copied_object(value: Any, twins: dict[int, Any]) -> Any:
    """A helper that a step may advance, such as a schedule. Objects inside it may be large, and are shared."""
    try:
        twin = copy.copy(value)
    except (TypeError, copy.Error):  # it is unique, as a lock or a process group is
        return value
    if twin is not value and hasattr(twin, "__dict__"):
        twins[id(value)] = twin
        vars(twin).update({name: _copied(each, twins) for name, each in vars(value).items()})
    return twin
