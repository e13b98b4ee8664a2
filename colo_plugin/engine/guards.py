"""Makes `nn.Module`'s own methods right for a sharded model: converting, zeroing and `state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.engine.engine import Engine
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor.flat_shard import FlatShard, Values, elements_for


def guard(structure: ModelStructure, params: Sequence[ManagedParam], engine: Engine, patches: Patches) -> None:
    for name, module in structure.modules.items():
        if name in structure.above_layers:
            patches.wrap(module, "_apply", partial(_refuse_conversion, params))
            patches.wrap(module, "zero_grad", partial(_zero_grad, engine))
        if any(param.spec.is_split for param in params_of(module).values()):
            patches.on_undo(module.register_state_dict_post_hook(_show_whole_shapes).remove)
            patches.on_undo(module.register_load_state_dict_pre_hook(_show_own_shapes).remove)


def _zero_grad(engine: Engine, method: Any, set_to_none: bool = True) -> None:
    zero_grad(engine, method.__self__.parameters(), set_to_none)


def zero_grad(engine: Engine, parameters: Any, set_to_none: bool) -> None:
    """torch's own would first read each gradient, which takes every rank."""
    pairs = [(parameter, engine.gradients.find(parameter)) for parameter in parameters]
    engine.gradients.zero((param for _, param in pairs if param), set_to_none)
    for parameter in (parameter for parameter, param in pairs if not param and parameter.grad is not None):
        parameter.grad = None if set_to_none else parameter.grad.detach().zero_()


def _refuse_conversion(
    params: Sequence[ManagedParam], apply: Any, convert: Callable[..., torch.Tensor], recurse: bool = True
) -> nn.Module:
    for dtype, device in {(param.spec.dtypes.stored, param.context.device) for param in params}:
        sample = torch.empty(0, dtype=dtype, device=device)
        if convert(sample) is not sample:
            raise RuntimeError("A sharded model cannot change its device or dtype. Convert it before training.")
    return apply.__self__


def _show_whole_shapes(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """So that a plain model can load it, and a file writer cannot take a block for the whole."""
    for attribute, param in params_of(module).items():
        entry = state.get(prefix + attribute)
        if isinstance(entry, FlatShard) and entry is not param.public:
            state[prefix + attribute] = entry.alias(param.spec.shape)


def _show_own_shapes(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch compares each entry's shape with the parameter's, which is this rank's block. `state` is its own copy."""
    for attribute, param in params_of(module).items():
        entry, public = state.get(prefix + attribute), param.public
        if isinstance(public, FlatShard) and entry is not None and entry.shape == param.spec.shape:
            elements = Values.of(elements_for(public.share, entry.detach()))
            state[prefix + attribute] = FlatShard(public.share, elements, public.shape, entry.dtype, public.device)
