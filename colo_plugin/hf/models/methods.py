"""A transformers model's own methods, made right for a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import saving
from colo_plugin.ops.randomness import Detour

_NEED_WHOLE_WEIGHTS = ("merge_and_unload", "merge_adapter", "unload", "add_adapter", "resize_token_embeddings")


def install(sharded: ShardedModel, inner: Any) -> None:
    if inner is None:
        return
    patches = sharded.patches
    if hasattr(sharded.root, "save_pretrained"):
        patches.wrap(sharded.root, "save_pretrained", partial(_save_pretrained, sharded))
    if inner.can_generate():
        patches.wrap(inner, "generate", partial(_generate, sharded))
    for module in {inner, sharded.root}:
        for name in filter(partial(hasattr, module), _NEED_WHOLE_WEIGHTS):
            patches.wrap(module, name, partial(_refuse_surgery, name))
        hook = module.register_forward_pre_hook(partial(_check_request, sharded, inner.config), with_kwargs=True)
        patches.undoers.append(hook.remove)


def _refuse_surgery(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} needs a plain model. First call colo_plugin.gather_model(model) on every rank.")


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


def _wait_for_other_holders(engine: Engine) -> None:
    topology = engine.topology
    channel = topology.arrivals if engine.store.stage == 3 else topology.replica.host
    if channel is not None:
        try:
            dist.monitored_barrier(channel, min(topology.timeout, timedelta(seconds=saving.MOST_SECONDS_TO_ARRIVE)))
        except RuntimeError as error:
            raise RuntimeError(
                "The model is sharded, so generating takes every rank, and not all of them came. Call generate on "
                "all ranks, outside any `if is_main_process:`."
            ) from error


def _agree_on_seed(engine: Engine, prompt: torch.Tensor | None, options: dict[str, Any]) -> int:
    """Ranks that stopped at different tokens would leave each other waiting, so their requests must be equal."""
    if options.get("max_time") or getattr(options.get("generation_config"), "max_time", None):
        raise ValueError("max_time would stop the ranks of one replica at different tokens. Use max_new_tokens.")
    plain = {key: value for key, value in options.items() if isinstance(value, int | float)}
    request = None if prompt is None else prompt.tolist(), plain
    everyone = engine.topology.replica.collect((int(torch.randint(2**62, ())), request), "the request to generate")
    if any(other != request for _, other in everyone):
        raise RuntimeError(
            "The ranks that share one copy of the model must generate with the same prompt and settings. "
            "Share prompts out with a prepared data loader or accelerator.split_between_processes."
        )
    return everyone[0][0]


def _generate(sharded: ShardedModel, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The ranks of one replica sample alike. Replicas may finish at different times."""
    engine, detour = sharded.engine, Detour(sharded.engine.scope.device)
    if engine.pipeline and engine.pipeline.stages.run:
        raise RuntimeError(
            "A pipeline cannot generate inside a training step, where its stages are at different microbatches. "
            "Generate between steps, or use tp_degree or zero_stage."
        )
    given = (*args, kwargs.get("input_ids"), kwargs.get("inputs"))
    prompt = next((x for x in given if torch.is_tensor(x) and not x.is_floating_point()), None)
    if not engine.scope.is_running:
        _wait_for_other_holders(engine)
    if engine.topology.replica.size > 1:
        detour.start(_agree_on_seed(engine, prompt, kwargs))
    kwargs["disable_compile"] = True  # on a GPU, a static cache would turn torch.compile on
    try:
        if engine.pipeline:
            return generate(*args, **kwargs | {"use_cache": False, "synced_gpus": False})
        if engine.scope.is_running:
            return generate(*args, **kwargs)
        with torch.no_grad(), engine.forward_pass(prompt, is_training=False), engine.scope.setting(defers_logits=False):
            return generate(*args, **kwargs | {"synced_gpus": False})
    finally:
        detour.end()
