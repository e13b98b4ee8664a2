"""A transformers model's own methods, made right for a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import saving
from colo_plugin.params.rng import RngFork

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
        patches.on_undo(hook.remove)


def _refuse_surgery(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} needs a plain model. First call colo_plugin.gather_model(model) on every rank.")


def _save_pretrained(sharded: ShardedModel, _: Any, save_directory: str | Path, *args: Any, **options: Any) -> None:
    options.pop("is_main_process", None)
    options.pop("state_dict", None)
    saving.save_model(sharded, Path(save_directory), **options)


def _check_request(sharded: ShardedModel, config: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    settings, context = sharded.engine.settings, sharded.engine.context

    def wants(option: str) -> bool:
        return bool(kwargs.get(option) or (kwargs.get(option) is None and getattr(config, option, False)))

    if settings.tp > 1 and wants("output_attentions"):
        raise RuntimeError("output_attentions would hold one rank's heads only. Use gather_model(model) first.")
    if (
        settings.sequence_parallel
        and torch.is_grad_enabled()
        and wants("output_hidden_states")
        and not context.state.is_probing
    ):
        raise RuntimeError("output_hidden_states would hold one rank's tokens only. Turn sequence_parallel off.")
    if settings.pp > 1:
        if any(kwargs.get(name) is not None for name in ("cache", "past_key_values", "cache_params")):
            raise RuntimeError("Pipeline stages keep no KV cache. Pass the whole sequence, with use_cache=False.")
        if wants("use_cache"):
            return args, kwargs | {"use_cache": False}
    return None


def _wait_for_other_holders(engine: Engine) -> None:
    mesh = engine.mesh
    group = mesh.world if engine.store.zero_stage == 3 else mesh.replica
    try:
        group.monitored_barrier(min(mesh.timeout, timedelta(seconds=saving.MOST_SECONDS_TO_ARRIVE)), "generate")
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
    everyone = engine.mesh.replica.all_gather_object(
        (int(torch.randint(2**62, ())), request), "the request to generate"
    )
    if any(other != request for _, other in everyone):
        raise RuntimeError(
            "The ranks that share one copy of the model must generate with the same prompt and settings. "
            "Share prompts out with a prepared data loader or accelerator.split_between_processes."
        )
    return everyone[0][0]


def _generate(sharded: ShardedModel, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The ranks of one replica sample alike. Replicas may finish at different times."""
    engine, rng = sharded.engine, RngFork(sharded.engine.context.device)
    if engine.pipeline and engine.pipeline.stages.run:
        raise RuntimeError(
            "A pipeline cannot generate inside a training step, where its stages are at different microbatches. "
            "Generate between steps, or use tp_degree or zero_stage."
        )
    given = (*args, kwargs.get("input_ids"), kwargs.get("inputs"))
    prompt = next((x for x in given if torch.is_tensor(x) and not x.is_floating_point()), None)
    if not engine.context.is_running:
        _wait_for_other_holders(engine)
    if engine.mesh.replica.size > 1:
        rng.start(_agree_on_seed(engine, prompt, kwargs))
    kwargs["disable_compile"] = True  # on a GPU, a static cache would turn torch.compile on
    try:
        if engine.pipeline:
            return generate(*args, **kwargs | {"use_cache": False, "synced_gpus": False})
        if engine.context.is_running:
            return generate(*args, **kwargs)
        with (
            torch.no_grad(),
            engine.forward_pass(prompt, is_training=False),
            engine.context.using(has_lazy_logits=False),
        ):
            return generate(*args, **kwargs | {"synced_gpus": False})
    finally:
        rng.end()
