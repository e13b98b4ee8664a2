"""Splits the tokens where they enter a model, and hands plain tensors to the parts that need them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.ops.tokens.shard import Layouts, from_locals, on_own_tokens, split_tokens, to_locals
from colo_plugin.params.module_view import params_within
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.recomputation import wrap_checkpoints
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure
from colo_plugin.params.token_group import TokenGroup

logger = logging.getLogger("colo_plugin")


def split_rows(
    structure: ModelStructure, cp: Group, barrier: Callable[[str], None], context: PassContext, patches: Patches
) -> None:
    """Call it after the probes, which run on whole rows."""
    if cp.size == 1:
        return
    if not structure.text_stacks and context.tokens is None and not world_rank():
        logger.warning(f"[colo] {type(structure.root).__name__} has no list of layers, so cp_degree may split nothing.")
    group = context.tokens = context.tokens or TokenGroup(cp, barrier, context.device)
    for table in structure.embeddings:
        wrap_forward(table, Slot.CONTEXT_PARALLEL, partial(_look_up, context, group), patches)
    layers = list(itertools.chain(*structure.text_stacks.values()))
    for layer in layers:
        wrap_forward(layer, Slot.CONTEXT_PARALLEL, partial(_run_layer, context, group, type(layer).__name__), patches)
    for experts in structure.experts:
        wrap_forward(experts, Slot.CONTEXT_PARALLEL, _run_experts, patches)
    for name in structure.above_text_layers:
        patches.wrap(structure.modules[name], "_call_impl", partial(_call_model, layers, group))


def gathered_in_layers(model: nn.Module) -> list[str]:
    """The operations inside layers that have needed whole rows so far."""
    group = params_within(model)[0].context.tokens
    return list(group.gathered) if group else []


def _look_up(context: PassContext, group: TokenGroup, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if context.state.splits_tokens and args and isinstance(args[0], torch.Tensor) and args[0].dim() == 2:
        args = (split_tokens(args[0], 1, group), *args[1:])
    return forward(*args, **kwargs)


def _run_layer(
    context: PassContext, group: TokenGroup, name: str, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Its input is whole if the script made it, or if an earlier operation needed whole rows."""
    hidden = args[0] if args else kwargs.get("hidden_states")
    is_split = not (context.state.keeps_whole_rows or context.state.is_probing)
    if is_split and isinstance(hidden, torch.Tensor) and hidden.dim() >= 3:
        hidden = split_tokens(hidden, 1, group)
        args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})
    with Patches() as patches:
        patches.set(group, "layer", name)
        return forward(*args, **kwargs)


def _run_experts(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """They sort the tokens, but treat each by itself."""

    def run(*values: torch.Tensor) -> torch.Tensor:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return on_own_tokens(run, *args, *kwargs.values())


def _call_model(layers: Sequence[nn.Module], group: TokenGroup, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with Patches() as patches:
        wrap_checkpoints(layers, patches, _checkpoint, group)
        return call(*args, **kwargs)


def _checkpoint(group: TokenGroup, checkpoint: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """It keeps the local tensors. To a reentrant checkpoint, a shard would stand for whole rows."""
    inputs, input_layouts = to_locals(args)
    output_layouts: Layouts = []

    def run(*inputs: Any, **kwargs: Any) -> Any:
        nonlocal output_layouts
        output, output_layouts = to_locals(function(*from_locals(inputs, input_layouts, group), **kwargs))
        return output

    output = checkpoint(run, *inputs, **kwargs)
    return from_locals(output, output_layouts, group)
