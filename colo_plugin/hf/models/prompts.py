"""Prompt and prefix tuning. peft saves no weight for them, but what its prompt encoder computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from colo_plugin.config import Settings
from colo_plugin.engine.model import ShardedModel
from colo_plugin.params.patches import Patches

_THROUGH_THE_CACHE = ("PREFIX_TUNING", "CARTRIDGE")


def _learned(model: Any) -> dict[str, Any]:
    configs = getattr(model, "peft_config", {}) if "prompt_encoder" in model._modules else {}
    return {name: config for name, config in configs.items() if config.is_prompt_learning}


def prompt_problems(model: nn.Module, settings: Settings) -> list[str]:
    return [
        f"{type(config).__name__} hands each layer its prefix in a KV cache, which pipeline stages do not keep. "
        "Use tp_degree or zero_stage=3 instead of pp_degree."
        for module in model.modules()
        for config in _learned(module).values()
        if settings.pp > 1 and config.peft_type in _THROUGH_THE_CACHE
    ]


def encoder_modules(model: Any) -> list[nn.Module]:
    return [module for name in _learned(model) for module in model.prompt_encoder[name].modules()]


def compute_prompts(sharded: ShardedModel, patches: Patches) -> None:
    """Every rank that saves calls it. The writer then has the prompts, and need not run the encoder alone."""
    model: Any
    for model in sharded.root.modules():
        if names := _learned(model):
            with torch.no_grad(), sharded.engine.forward_pass(None):
                prompts = {name: model.get_prompt_embedding_to_save(name).clone() for name in names}
            patches.set(model, "get_prompt_embedding_to_save", prompts.__getitem__)


def stand_in_for_prompts(model: Any, state: Mapping[str, torch.Tensor], patches: Patches) -> None:
    """For loading. peft puts a file's prompt into the encoder's table, so that weight's entry stands for it."""
    tables = {name: state.get(f"prompt_encoder.{name}.embedding.weight", torch.empty(0)) for name in _learned(model)}
    if tables:
        patches.set(model, "get_prompt_embedding_to_save", tables.__getitem__)
