"""A transformers model's own methods, made right for a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.compiled.layers import CACHE_ARGUMENTS, compiler_of
from colo_plugin.config import Refusal
from colo_plugin.engine.gathering import gathered
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import saving
from colo_plugin.hf.models.calls import is_the_librarys, names_cache, takes, without_cache
from colo_plugin.hf.models.generation import generate
from colo_plugin.params.module_view import params_within
from colo_plugin.params.structure import lineage

# These add, replace or remove modules, so the plan no longer describes the model.
_RESTRUCTURING = (
    "merge_and_unload", "unload", "add_adapter", "add_weighted_adapter", "delete_adapter", "resize_token_embeddings"
)  # fmt: skip


def install(sharded: ShardedModel, inner: Any) -> None:
    patches = sharded.patches
    for module in sharded.structure.modules.values():
        if _defines(module, "save_pretrained"):
            patches.wrap(module, "save_pretrained", partial(saving.save_pretrained, sharded, module))
        if _defines(module, "get_base_layer"):  # one of peft's layers
            for name in filter(partial(_defines, module), ("merge", "unmerge")):
                patches.wrap(module, name, partial(_edit_layer, sharded, module))
        if is_the_librarys(module):
            for name in filter(partial(_defines, module), _RESTRUCTURING):
                patches.wrap(module, name, partial(_restructure, sharded, name))
    if inner is None:
        return
    if inner.can_generate():
        patches.wrap(inner, "generate", partial(generate, sharded.engine, inner))
    # A wrapper may call the backbone alone.
    above_layers = [sharded.structure.modules[name] for name in lineage(next(iter(sharded.structure.stacks), ""))]
    for module in {inner, sharded.root, *filter(names_cache, above_layers)}:
        hook = module.register_forward_pre_hook(partial(_check_request, sharded, inner.config), with_kwargs=True)
        patches.on_undo(hook.remove)


def _defines(module: nn.Module, name: str) -> bool:
    """peft's modules also pass on attributes of the model inside."""
    return name in vars(module) or hasattr(type(module), name)


def _edit_layer(
    sharded: ShardedModel, layer: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """So `merge_adapter` holds one layer's whole weights at a time."""
    if any(param.spec.dequantized for param in params_within(layer)):
        raise Refusal(
            "An adapter cannot be merged into a sharded 4-bit weight, which would have to be quantized anew. Call "
            "colo_plugin.gather_model(model) first, or load the saved adapter onto the bf16 model and merge there."
        )
    lent = sharded.engine.store.weights.lent
    parameters = [param.public for param in params_within(layer) if param.is_sharded and param not in lent]
    with gathered(parameters):
        return method(*args, **kwargs)


def _restructure(sharded: ShardedModel, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Where every rank has all the weights, the model turns plain. It is sharded anew if it trains again."""
    if not sharded.engine.holds_whole_weights:
        raise RuntimeError(
            f"{name} changes the model's structure, which its ranks have shared out. Call it before training, or "
            "after colo_plugin.gather_model(model) on every rank once training has ended. To change values only, use "
            "merge_adapter or `with colo_plugin.gathered(model):`."
        )
    if release := vars(sharded.root).get("_colo_release"):
        release()
        sharded.root.to(sharded.engine.context.device if not sharded.engine.store.offloads else "cpu")
    return method(*args, **kwargs)


def _check_request(sharded: ShardedModel, config: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    settings, context = sharded.engine.settings, sharded.engine.context

    def wants(option: str) -> bool:
        return bool(kwargs.get(option) or (kwargs.get(option) is None and getattr(config, option, False)))

    if settings.tp > 1 and wants("output_attentions"):
        raise RuntimeError(
            "output_attentions would hold one rank's heads only. Read them with a forward hook on the attention "
            "module, or call gather_model(model) once training has ended."
        )
    if (
        settings.sequence_parallel
        and torch.is_grad_enabled()
        and wants("output_hidden_states")
        and not context.state.is_probing
    ):
        raise RuntimeError("output_hidden_states would hold one rank's tokens only. Turn sequence_parallel off.")
    has_cache = any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
    if settings.pp > 1:
        if has_cache:
            raise RuntimeError("Pipeline stages keep no KV cache. Pass the whole sequence, with use_cache=False.")
        is_asked = kwargs.get("use_cache") or (is_the_librarys(module) and wants("use_cache"))
        if is_asked and takes(module, "use_cache"):
            return without_cache(module, args, kwargs)
    # Training on labels has no use for the cache that the config turns on, which would keep layers uncompiled.
    is_training = module.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
    is_default = kwargs.get("use_cache") is None and not has_cache
    if is_training and is_default and compiler_of(sharded.root).is_on and names_cache(module):
        return without_cache(module, args, kwargs)
    return None
