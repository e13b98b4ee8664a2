"""Makes a copy or a pickle of a sharded model, or of a part of it, a plain one with no trace of the plugin."""

from __future__ import annotations

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from colo_plugin.engine.model import ShardedModel
from colo_plugin.params.four_bit import CODES, FORMAT
from colo_plugin.params.four_bit_parts import as_params4bit
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.slots import without_wrappers
from colo_plugin.tensor.flat_shard import FlatShard


def allow_copies(sharded: ShardedModel) -> None:
    """copy and pickle look these methods up on the instance. Each sees a tied parameter once, so ties survive."""
    patches = sharded.patches
    for module in sharded.structure.modules.values():
        if is_parametrized(module):  # torch gives it a method that reads its attributes directly, and bars pickling
            patches.set(module, "__deepcopy__", partial(_copy_module, sharded, module))
        else:
            patches.set(module, "__getstate__", partial(_pickled_state, sharded, module))
    for param in (param for param in sharded.params if param.is_sharded and sharded.holds_whole(param)):  # offloaded
        patches.set(param.public, "__deepcopy__", partial(_copy_parameter, sharded, param))
        patches.set(param.public, "__reduce_ex__", partial(_reduce_parameter, sharded, param))


class _Autocast:
    """accelerate's mixed-precision forward. A copy keeps it, as stock's does. A pickle gets the plain one."""

    def __init__(self, wrapped: Any, plain: Any) -> None:
        self.wrapped = wrapped
        self.plain = plain

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.wrapped, memo)

    def __reduce__(self) -> Any:
        return self.plain.__reduce__()


def _plain_attributes(sharded: ShardedModel, module: nn.Module) -> dict[str, Any]:
    parameters = dict(module._parameters.items())
    for attribute, param in params_of(module).items():
        if isinstance(parameters[attribute], FlatShard) and not sharded.holds_whole(param):
            raise RuntimeError(
                f"{param.spec.name} is split over ranks, so this rank cannot copy or pickle its module. Do it on "
                "every rank inside `with colo_plugin.gathered(model):`."
            )
    attributes = without_wrappers(sharded.patches.unpatched(module, dict(vars(module))))
    attributes.pop("_is_accelerate_prepared", None)
    methods = {name: vars(module).get(name) for name in ("forward", "_original_forward")}
    if all(isinstance(method, MethodType) and method.__self__ is module for method in methods.values()):
        attributes["_original_forward"] = methods["_original_forward"]
        attributes["forward"] = _Autocast(*methods.values())
    if format := attributes.pop(FORMAT, None):
        parts = {name: _copy_of_part(sharded, params_of(module)[name]) for name in format.part_shapes}
        parameters = {CODES: as_params4bit(module, parts), "bias": parameters["bias"]}
    return attributes | {"_parameters": parameters}


def _copy_of_part(sharded: ShardedModel, param: ManagedParam) -> torch.Tensor:
    """A view would take its whole chunk along."""
    if isinstance(param.public, FlatShard):
        return sharded.copy_of_whole(param, _device_with_room(param))
    return param.public.detach().clone()


def _device_with_room(param: ManagedParam) -> torch.device:
    """For copies that are all kept at once, as pickle's are. An offloaded model's would not fit on the device."""
    return torch.device("cpu") if param.spec.is_paged else param.context.device


def _pickled_state(sharded: ShardedModel, module: nn.Module) -> Any:
    """The class's own method decides, on a stand-in that has the plain attributes."""
    plain = object.__new__(type(module))
    vars(plain).update(_plain_attributes(sharded, module))
    return plain.__getstate__()


def _copy_module(sharded: ShardedModel, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(module)] = object.__new__(type(module))
    vars(twin).update(copy.deepcopy(_plain_attributes(sharded, module), memo))
    return twin


def _plain_parameter(sharded: ShardedModel, param: ManagedParam, device: torch.device) -> nn.Parameter:
    return nn.Parameter(sharded.copy_of_whole(param, device), param.public.requires_grad)


def _copy_parameter(sharded: ShardedModel, param: ManagedParam, memo: dict[int, Any]) -> nn.Parameter:
    return _plain_parameter(sharded, param, param.context.device)


def _reduce_parameter(sharded: ShardedModel, param: ManagedParam, protocol: int) -> Any:
    return _plain_parameter(sharded, param, _device_with_room(param)).__reduce_ex__(protocol)
