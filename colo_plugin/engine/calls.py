"""Makes each call of a sharded model a forward pass of the engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.engine.engine import Engine
from colo_plugin.ops.tokens.shard import TokenShard
from colo_plugin.params.module_view import params_within
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure, is_within


def run_calls_in_engine(structure: ModelStructure, engine: Engine, patches: Patches) -> None:
    main_stack = next(iter(structure.stacks), "")
    engine.watch(_modules_run_here(structure), patches)
    for name, module in structure.modules.items():
        # Not `forward`, which TRL replaces and peft bypasses.
        if name in structure.above_layers or isinstance(module, nn.Embedding):
            patches.wrap(module, "_call_impl", partial(_call, engine, module, is_within(main_stack, name)))
        elif engine.pipeline and not is_within(name, main_stack) and _is_on_last_stage(module, engine):
            patches.wrap(module, "_call_impl", partial(_call_head, engine, module))


def _modules_run_here(structure: ModelStructure) -> list[nn.Module]:
    """All but those inside other stages' layers."""
    absent: set[nn.Module] = set()
    held: set[nn.Module] = set()
    for layer in structure.layers:
        params = params_within(layer)
        is_absent = bool(params) and all(param.storage is None for param in params)
        (absent if is_absent else held).update(layer.modules())
    skipped = absent.difference(held, structure.layers)
    return [module for module in structure.modules.values() if module not in skipped]


def _is_on_last_stage(module: nn.Module, engine: Engine) -> bool:
    params = params_within(module)
    return bool(params) and all(engine.mesh.pp.size - 1 in param.spec.pp_stages for param in params)


def _call(
    engine: Engine, module: nn.Module, spans_stages: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if engine.context.is_running:
        return call(*args, **kwargs)
    if module.training and torch.is_grad_enabled() and not engine.context.state.is_probing:
        engine.buffers.before_forward()
    inputs = _tensors((kwargs.get("input_ids"), args, kwargs.get("inputs_embeds"), kwargs))
    if engine.context.tokens and not isinstance(module, nn.Embedding):
        call = partial(_on_split_rows, engine.context, call)
    run = partial(_run, engine, module, inputs[0] if inputs else None, partial(call, *args, **kwargs))
    if spans_stages and engine.unscheduled and engine.unscheduled.stages.run is None:
        if torch.is_grad_enabled():
            engine.gradients.reopen()  # it may take every stage, and the later ones first wait for their input
        return engine.unscheduled.forward(run, inputs)
    return run()


def _on_split_rows(context: PassContext, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With no graph the results are whole, so that one rank may read them alone."""
    with context.using(splits_tokens=not context.state.keeps_whole_rows):
        output = call(*args, **kwargs)
    if torch.is_grad_enabled() or not any(isinstance(x, TokenShard) for x in tree_leaves(output)):
        return output
    return tree_map_only(TokenShard, TokenShard.whole, output)


def _call_head(engine: Engine, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A loop may apply a module of the last stage to the model's output, and every rank needs the result."""
    assert engine.unscheduled is not None
    if engine.context.is_running or engine.unscheduled.stages.run is not None:
        return call(*args, **kwargs)
    run = partial(_run, engine, module, None, partial(call, *args, **kwargs))
    return engine.unscheduled.on_last_stage(run, _tensors((args, kwargs)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run(engine: Engine, module: nn.Module, tokens: torch.Tensor | None, call: Callable[[], Any]) -> Any:
    with engine.forward_pass(tokens, module):
        return call()
