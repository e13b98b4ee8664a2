"""Describes a transformers or peft model to the layers below, and says what about it cannot work."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from colo_plugin.config import Settings
from colo_plugin.expert_parallel.plan import expert_problems
from colo_plugin.hf.models import weight_adapters
from colo_plugin.hf.models.calls import is_the_librarys, names_cache, takes, without_cache
from colo_plugin.hf.models.families import styles_for
from colo_plugin.hf.models.images import VisionTower
from colo_plugin.hf.models.labels import count_labels_early
from colo_plugin.hf.models.prompts import prompt_problems
from colo_plugin.hf.models.quantization import quantization_problems
from colo_plugin.params.four_bit import format_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure, is_linear
from colo_plugin.pipeline.partition import pipeline_problems
from colo_plugin.tensor_parallel.plan import matches

_LORA_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")


def pretrained_within(model: nn.Module) -> Any:
    """The outermost transformers model, which peft or a user's module may wrap."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def describe(model: nn.Module, settings: Settings) -> ModelStructure:
    inner = pretrained_within(model)
    config = inner.config.get_text_config() if inner is not None else None
    structure = ModelStructure(
        model, config, styles=styles_for(config, dict(settings.tp_plan or {})), recorded=_recorded
    )
    structure.adapted = {module: parts for module in model.modules() if (parts := _lora_parts(module))}
    wrappers = weight_adapters.find_wrappers(model)
    structure.weight_adapters = {base: weight_adapters.adapters_of(each) for base, each in wrappers.items()}
    structure.experts = [module for module in model.modules() if _uses_experts_interface(module)]
    structure.before_sharding = partial(_before_sharding, structure)
    if inner is None:
        return structure
    structure.is_encoder_decoder = bool(getattr(inner.config, "is_encoder_decoder", False))
    structure.float32_kernels = _float32_kernels(model)
    with suppress(NotImplementedError, AttributeError):
        tables = [module for module in inner.get_input_embeddings().modules() if isinstance(module, nn.Embedding)]
        weights = [table.weight for table in tables]
        structure.embeddings = [
            m for m in model.modules() if isinstance(m, nn.Embedding) and any(m.weight is weight for weight in weights)
        ]
    if isinstance(head := inner.get_output_embeddings(), nn.Module):
        structure.heads = [
            module
            for name, module in head.named_modules()
            if isinstance(module, nn.Linear) and module in structure.linears and "lora_" not in name
            if format_of(module) is None
        ]
    if "input_ids" in inspect.signature(type(inner).forward).parameters:
        structure.sample = partial(_sample, structure)
        structure.run_tower = VisionTower.within(inner)
        structure.before_probe = partial(_turn_off_cache, model)
    return structure


def _uses_experts_interface(module: nn.Module) -> bool:
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys() and hasattr(module, "_apply_gate")


def _before_sharding(structure: ModelStructure, patches: Patches) -> None:
    weight_adapters.install(structure.root, patches)
    if structure.heads:
        count_labels_early(structure.root, pretrained_within(structure.root), patches)


def _float32_kernels(model: nn.Module) -> list[tuple[object, str, object]]:
    """Flash attention and fused experts take half precision only. Every model also has eager code for both."""
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    has_experts = any(parameter.dim() == 3 for parameter in model.parameters())
    swaps: list[tuple[object, str, object]] = []
    for config in configs.values():
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa", "flex_attention"):
            swaps.append((config, "_attn_implementation_internal", "eager"))
        if has_experts and getattr(config, "_experts_implementation", None) not in (None, "eager"):
            swaps.append((config, "_experts_implementation_internal", "eager"))
    return swaps


def _lora_parts(module: Any) -> tuple[nn.Module, list[nn.Module], list[nn.Module]] | None:
    """Only plain LoRA is linear in its input. Any other adapter sees its base layer gathered, which is exact."""
    is_lora = f"{type(module).__module__}.{type(module).__name__}" in _LORA_LAYERS
    if is_lora and is_linear(module.base_layer) and not module.lora_variant:
        return module.base_layer, list(module.lora_A.values()), list(module.lora_B.values())
    return None


def _recorded() -> dict[str, list[Any]]:
    collected = output_capturing._active_collector.get() or {}
    return {key: values for key, values in collected.items() if not key.startswith("_")}


def _sample(structure: ModelStructure, length: int, device: torch.device) -> dict[str, Any]:
    size = min(getattr(structure.config, "vocab_size", None) or 8, 64)
    # Two rows, or a module that mixes up rows and heads would pass.
    ids = (torch.arange(2 * length, device=device) * 7 % max(size - 3, 1) + min(3, size - 1)).view(2, length)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if structure.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if names_cache(pretrained_within(structure.root)) and is_the_librarys(structure.root):
        inputs["use_cache"] = False
    return {name: value for name, value in inputs.items() if name == "input_ids" or takes(structure.root, name)}


def _turn_off_cache(model: nn.Module, patches: Patches) -> None:
    """A probe runs a block several times, and each would add to the cache. A script's wrapper passes no option on."""
    for module in filter(names_cache, model.modules()):
        patches.on_undo(module.register_forward_pre_hook(without_cache, with_kwargs=True, prepend=True).remove)


def model_problems(model: nn.Module, settings: Settings) -> list[str]:
    inner, structure = pretrained_within(model), describe(model, settings)
    problems = pipeline_problems(structure, settings) + prompt_problems(model, settings)
    problems += expert_problems(structure, settings.ep)
    problems += quantization_problems(structure, inner)
    if len(set((getattr(inner, "hf_device_map", None) or {}).values())) > 1:
        problems.append("The model was spread over devices by device_map. Load it without one; the plugin places it.")
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        problems.append("The model is already sharded. Load it without tp_plan or distributed_config.")
    if not all(hasattr(each[0], "get_delta_factors") for each in weight_adapters.find_wrappers(model).values()):
        problems.append("LoRA on experts, or other target_parameters, needs a newer peft. Install peft>=0.22.")
    for pattern in settings.tp_plan or ():
        if not any(matches(name, pattern) for name in structure.modules):
            problems.append(f"tp_plan: {pattern!r} matches no module. Use the end of a name from named_modules().")
    return problems
