"""Makes `nn.Module`'s own methods right for a sharded model: converting, zeroing and `state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.engine.engine import Engine
from colo_plugin.params.parameter import ManagedParam, params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure, lineage
from colo_plugin.tensor.colo_tensor import ColoTensor
from colo_plugin.tensor.deferred import unreadable


def guard(structure: ModelStructure, params: Sequence[ManagedParam], engine: Engine, patches: Patches) -> None:
    above_layers = {"", *(name for stack in structure.stacks for name in lineage(stack))}
    for name, module in structure.modules.items():
        if name in above_layers:
            patches.wrap(module, "_apply", partial(_refuse_conversion, params))
            patches.wrap(module, "zero_grad", lambda *_, **__: engine.gradients.clear())
        if any(isinstance(param.public, ColoTensor) for param in params_of(module).values()):
            patches.on_undo(module.register_state_dict_post_hook(_hide_shards).remove)
    hook = structure.root.register_load_state_dict_post_hook(lambda *_: engine.store.refresh(params))
    patches.on_undo(hook.remove)


def _refuse_conversion(
    params: Sequence[ManagedParam], apply: Any, convert: Callable[..., torch.Tensor], recurse: bool = True
) -> nn.Module:
    for dtype, device in {(param.spec.dtypes.stored, param.context.device) for param in params}:
        sample = torch.empty(0, dtype=dtype, device=device)
        if convert(sample) is not sample:
            raise RuntimeError("A sharded model cannot change its device or dtype. Convert it before training.")
    return apply.__self__


def _hide_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """File writers read a tensor's storage directly, and would save a shard as if it were the whole."""
    for attribute, param in params_of(module).items():
        if isinstance(param.public, ColoTensor):
            spec = param.spec
            message = (
                f"{spec.name} is sharded. On every rank, save with trainer.save_model(), or call "
                "colo_plugin.gather_model(model) for a plain model."
            )
            state[prefix + attribute] = unreadable(spec.shape, spec.dtypes.stored, param.context.device, message)
