"""Makes each call of a sharded model a forward pass of the engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.engine.engine import Engine
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure, is_within, lineage
from colo_plugin.pipeline.relay import relay


def run_calls_in_engine(structure: ModelStructure, engine: Engine, patches: Patches) -> None:
    above_layers = {"", *(name for stack in structure.stacks for name in lineage(stack))}
    main_stack = next(iter(structure.stacks), "")
    engine.watch(list(structure.modules.values()), patches)
    for name, module in structure.modules.items():
        if name in above_layers or isinstance(module, nn.Embedding):
            # Not `forward`, which TRL replaces and peft bypasses.
            patches.wrap(module, "_call_impl", partial(_call, engine, module, is_within(main_stack, name)))


def _call(
    engine: Engine, module: nn.Module, spans_stages: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    context, pipeline = engine.context, engine.pipeline
    if context.is_running:
        return call(*args, **kwargs)
    if pipeline and spans_stages and pipeline.stages.run is None:
        with torch.set_grad_enabled(context.state.is_probing and torch.is_grad_enabled()):
            return relay(pipeline, lambda: _call(engine, module, spans_stages, call, *args, **kwargs))
    inputs = tree_leaves((kwargs.get("input_ids"), args, kwargs.get("inputs_embeds"), kwargs))
    with engine.forward_pass(next((x for x in inputs if isinstance(x, torch.Tensor)), None), module.training):
        return call(*args, **kwargs)
