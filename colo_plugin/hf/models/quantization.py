"""Quantized models. Those with the 4-bit linear layers of bitsandbytes can be sharded, and no others."""

from __future__ import annotations

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from colo_plugin.config import refuse
from colo_plugin.params.four_bit import FORMAT, FourBitFormat, format_of
from colo_plugin.params.structure import ModelStructure, shapes_within

QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_OTHER_WAYS = "Load it in bf16, or with BitsAndBytesConfig(load_in_4bit=True)."
_SKIP = "Leave it unquantized, by naming it in llm_int8_skip_modules."


def quantization_problems(structure: ModelStructure, inner: Any) -> list[str]:
    """`inner` is the transformers model, if there is one."""
    is_quantized = getattr(inner, "hf_quantizer", None) or getattr(inner, "is_quantized", False)
    if is_quantized and not getattr(inner, "is_loaded_in_4bit", False):
        return [f"A model that is quantized with {_method_of(inner)} cannot be sharded. {_OTHER_WAYS}"]
    for name, module in structure.modules.items():
        if (format := format_of(module)) is None:
            continue
        if module not in structure.linears:
            return [f"The 4-bit layer {name} has a forward or an adapter that works on its weight itself. {_SKIP}"]
        if format.shape[1] % 2:
            return [f"The 4-bit layer {name} has an odd number of inputs, so its rows share bytes. {_SKIP}"]
    unquantized = shapes_within(structure.root).keys() - structure.four_bit.keys()
    for name, parameter in structure.parameters.items():
        is_packed = not parameter.is_floating_point() or parameter.itemsize < 2 or hasattr(parameter, "bnb_quantized")
        if parameter in unquantized and parameter.dim() > 1 and is_packed:
            return [f"{name} is quantized in a way that cannot be sharded. {_OTHER_WAYS}"]
    return []


def _method_of(model: Any) -> str:
    if getattr(model, "is_loaded_in_8bit", False):
        return "load_in_8bit"
    method = getattr(model, "quantization_method", "another method")
    return getattr(method, "value", method)


def four_bit_options(config: Any, is_asked_for: bool) -> dict[str, Any] | None:
    """The `BitsAndBytesConfig` that a model is stored with, or else QLoRA's if that is asked for."""
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("load_in_4bit"):
        return stored
    if stored and is_asked_for:
        refuse([f"This model is stored quantized with {stored.get('quant_method')}. Start from its bf16 weights."])
    return QLORA if is_asked_for else None


def plan_in_four_bits(model: Any, options: dict[str, Any]) -> None:
    """Marks the layers that transformers would quantize, in a model with no weights. It needs no bitsandbytes."""
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, options.get("llm_int8_skip_modules"), model._keep_in_fp32_modules
    )
    is_nested = bool(options.get("bnb_4bit_use_double_quant"))
    for name, module in model.named_modules():
        if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped):
            shape = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
            setattr(module, FORMAT, FourBitFormat(shape, module.weight.dtype, is_nested=is_nested))
