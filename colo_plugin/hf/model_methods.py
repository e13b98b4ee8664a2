"""A transformers model's own methods, made right for a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf import saving
from colo_plugin.ops.randomness import Detour


def install(sharded: ShardedModel, inner: Any) -> None:
    if inner is None:
        return
    patches = sharded.patches
    if hasattr(sharded.root, "save_pretrained"):
        patches.wrap(sharded.root, "save_pretrained", partial(_save_pretrained, sharded))
    if inner.can_generate():
        patches.wrap(inner, "generate", partial(_generate, sharded))
    for module in {inner, sharded.root}:
        hook = module.register_forward_pre_hook(partial(_check_request, sharded, inner.config), with_kwargs=True)
        patches.undoers.append(hook.remove)


def _save_pretrained(sharded: ShardedModel, _: Any, save_directory: str | Path, *args: Any, **options: Any) -> None:
    options.pop("is_main_process", None)
    options.pop("state_dict", None)
    saving.save_model(sharded, Path(save_directory), **options)


def _check_request(sharded: ShardedModel, config: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    settings, scope = sharded.engine.settings, sharded.engine.scope

    def wants(option: str) -> bool:
        return bool(kwargs.get(option) or (kwargs.get(option) is None and getattr(config, option, False)))

    if settings.tp > 1 and wants("output_attentions"):
        raise RuntimeError("output_attentions would hold one rank's heads only. Use gather_model(model) first.")
    if (
        settings.sequence_parallel
        and torch.is_grad_enabled()
        and wants("output_hidden_states")
        and not scope.is_probing
    ):
        raise RuntimeError("output_hidden_states would hold one rank's tokens only. Turn sequence_parallel off.")
    if settings.pp > 1:
        if any(kwargs.get(name) is not None for name in ("cache", "past_key_values", "cache_params")):
            raise RuntimeError("Pipeline stages keep no KV cache. Pass the whole sequence, with use_cache=False.")
        if wants("use_cache"):
            return args, kwargs | {"use_cache": False}
    return None


def _generate(sharded: ShardedModel, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The ranks of one replica sample alike. Replicas may finish at different times."""
    engine = sharded.engine
    detour, replica = Detour(engine.scope.device), engine.topology.replica
    if replica.size > 1:
        detour.start(replica.share(int(torch.randint(2**62, ())), "the seed for sampling"))
    try:
        if engine.pipeline:
            return generate(*args, **kwargs | {"use_cache": False, "synced_gpus": False})
        if engine.scope.is_running:
            return generate(*args, **kwargs)
        prompt = next((x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs")) if torch.is_tensor(x)), None)
        with torch.no_grad(), engine.forward_pass(prompt, is_training=False), engine.scope.setting(defers_logits=False):
            return generate(*args, **kwargs | {"synced_gpus": False})
    finally:
        detour.end()
