"""Tells the store when a unit starts and ends, in forward and in backward."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.params.module_view import params_of
from colo_plugin.params.pass_state import is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure, is_within
from colo_plugin.zero.store import ParamStore
from colo_plugin.zero.trace import Unit


def mark_boundaries(
    structure: ModelStructure,
    store: ParamStore,
    units: Mapping[str, Unit],
    tuned: Collection[nn.Module],
    patches: Patches,
) -> None:
    """Around each layer, and each other unit whose own code reads a weight. `tuned` modules save no weight."""

    def reads_weights(module: nn.Module) -> bool:
        owners = (member for member in module.modules() if member not in tuned and not isinstance(member, nn.Embedding))
        return any(param.spec.is_paged for owner in owners for param in params_of(owner).values())

    layers = {layer for stack in structure.stacks.values() for layer in stack}
    for name, module in structure.modules.items():
        unit = units.get(name)
        is_layer = module in layers
        if is_layer or (
            unit and reads_weights(module) and not any(is_within(stack, name) for stack in structure.stacks)
        ):
            wrapper = partial(_run_unit, store, unit, is_layer, reads_weights(module))
            wrap_forward(module, Slot.ZERO_UNIT, wrapper, patches)


def _run_unit(
    store: ParamStore,
    unit: Unit | None,
    is_layer: bool,
    may_save_weights: bool,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    store.enter(unit)
    if unit is None:
        output = forward(*args, **kwargs)
    else:
        with store.lending(unit, may_save_weights):
            output = forward(*args, **kwargs)
    if is_layer and torch.is_grad_enabled() and not is_in_autograd():
        first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)), None)
        is_skipped = any(first is value for value in (*args, *kwargs.values()))
        if first is not None and first.grad_fn is not None and not is_skipped:
            first.grad_fn.register_prehook(lambda _: store.enter(unit))
    return output
