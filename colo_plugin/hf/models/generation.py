"""`generate` on a sharded model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.dims import EXPERT_REPLICAS
from colo_plugin.config import refuse
from colo_plugin.engine.engine import Engine
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork


def generate(engine: Engine, model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The ranks of one replica sample alike. Replicas may finish at different times."""
    if engine.pipeline and engine.pipeline.stages.run:
        refuse([
            "A pipeline cannot generate inside a training step, where its stages are at different microbatches. "
            "Generate between steps, or use tp_degree or zero_stage."
        ])  # fmt: skip
    given = (*args, kwargs.get("input_ids"), kwargs.get("inputs"))
    prompt = next((x for x in given if torch.is_tensor(x) and not x.is_floating_point()), None)
    replicas = engine.mesh.replica
    if engine.mesh.ep.size > 1:
        replicas = engine.mesh.group(*EXPERT_REPLICAS)
        method = partial(_in_step_with_peers, engine, model, method)
    if not engine.context.is_running:
        (engine.mesh.world if engine.store.zero_stage == 3 else replicas).require_all("generate")
    with _as_one_process(engine, prompt, kwargs), engine.context.using(keeps_whole_rows=True):
        kwargs = _without_compiling(kwargs)
        if engine.pipeline:
            return method(*args, **kwargs | {"use_cache": False, "synced_gpus": False})
        if engine.context.is_running:
            return method(*args, **kwargs)
        with torch.no_grad(), engine.forward_pass(prompt), _token_by_token(engine, model):
            return method(*args, **kwargs | {"synced_gpus": False})


def _without_compiling(options: dict[str, Any]) -> dict[str, Any]:
    """On a GPU, a static cache would turn torch.compile on. transformers warns of a flag beside a config."""
    config = copy.copy(options.get("generation_config"))
    if config is None or "disable_compile" in options:
        return options | {"disable_compile": True}
    config.disable_compile = True
    return options | {"generation_config": config}


@contextmanager
def _token_by_token(engine: Engine, model: nn.Module) -> Iterator[None]:
    def start_token(call: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        engine.store.start_token()
        return call(*inputs, **options)

    with engine.context.using(has_lazy_logits=False), engine.store.generating(), Patches() as patches:
        patches.wrap(model, "_call_impl", start_token)
        yield


def _in_step_with_peers(
    engine: Engine, model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A rank that has finished still holds experts, so it runs the model on one token while any peer goes on."""

    def anyone_goes_on(goes_on: bool) -> bool:
        engine.store.barrier("ep", "generate a token")
        return engine.mesh.peers.any(goes_on, "whether generation goes on")

    def announce(call: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        anyone_goes_on(True)
        return call(*inputs, **options)

    with Patches() as patches:
        patches.wrap(model, "_call_impl", announce)
        output = method(*args, **kwargs)
    with torch.no_grad():
        while anyone_goes_on(False):
            model(input_ids=torch.ones(1, 1, dtype=torch.long, device=engine.context.device), use_cache=False)
    return output


@contextmanager
def _as_one_process(engine: Engine, prompt: torch.Tensor | None, options: dict[str, Any]) -> Iterator[None]:
    """A replica draws from its first rank's random state, and only what one process would draw.

    Ranks that stopped at different tokens would leave each other waiting, so their requests must be equal.
    """
    replica = engine.mesh.replica
    if replica.size == 1:
        yield
        return
    if options.get("max_time") or getattr(options.get("generation_config"), "max_time", None):
        raise ValueError("max_time would stop the ranks of one replica at different tokens. Use max_new_tokens.")
    plain = {key: value for key, value in options.items() if isinstance(value, int | float)}
    request = None if prompt is None else prompt.tolist(), plain
    generators = RngFork(engine.context.device).generators
    own_states = [generator.get_state() for generator in generators]
    everyone = replica.all_gather_object((own_states, request), "the request to generate")
    if any(other != request for _, other in everyone):
        raise RuntimeError(
            "The ranks that share one copy of the model must generate with the same prompt and settings. "
            "Share prompts out with a prepared data loader or accelerator.split_between_processes."
        )
    states = zip(generators, own_states, everyone[0][0], strict=True)
    borrowing = [(generator, own, first) for generator, own, first in states if not torch.equal(own, first)]
    for generator, _, first in borrowing:
        generator.set_state(first)
    try:
        yield
    finally:
        for generator, own, _ in borrowing:
            generator.set_state(own)
