"""Builds a model from its config, at full size or shrunk to a few megabytes with its architecture kept."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn

HEAD_SIZE = 16
VOCABULARY = 131
_LAYER_COUNTS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|depth"
_HEAD_COUNTS = r"(num|n)_(attention_|decoder_attention_)?heads?|(de|en)coder_attention_heads"
_KV_COUNTS = r"(\w+_)?num_(\w+_)?(key_value|kv)_heads|kv_n_heads"
_WIDTHS = (
    r"hidden_size|d_model|n_embe?d|emb_dim|(embed_)?dim|word_embed_proj_dim|lru_width"
    r"|(input_|output_)?embedding_(size|dim)"
)
_CEILINGS = {
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|n_inner|hidden_dim|intermediate_size_mlp)": 96,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group|topk_group|(mamba_)?n_groups": 1,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers": 1,
    r".*_lora_rank|hidden_size_per_layer_input|laurel_rank|(mamba_)?d_state|(ssm_)?state_size|(mamba_)?chunk_size": 16,
    r"(global_|v_|swa_|swa_v_|attention_|linear_(\w+_)?)?head_dim|d_kv|d_head|kv_channels|qk_nope_head_dim": HEAD_SIZE,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"linear_num_(key_|value_)?heads": 4,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"n_positions|max_seq_len": 256,
    r"num_nextn_predict_layers|num_mtp_layers": 0,
}  # fmt: skip


def build_model(config: Any, dtype: torch.dtype = torch.float32) -> nn.Module:
    kinds = [transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM]
    if any("ConditionalGeneration" in name for name in getattr(config, "architectures", None) or ()):
        kinds.insert(0, kinds.pop(1))
    for kind in kinds:
        if type(config) in kind._model_mapping:
            return kind.from_config(config, dtype=dtype)
    raise ValueError(f"transformers has no language model for the type {config.model_type!r}.")


def shrink_config(config: Any, depth: int) -> Any:
    values = _shrink(copy.deepcopy(config.to_dict()), depth)
    for key in ("quantization_config", "dtype", "torch_dtype"):
        values.pop(key, None)
    return type(config).from_dict(values)


def _find(values: dict[str, Any], pattern: str) -> int | None:
    return next((value for key, value in values.items() if re.fullmatch(pattern, key) and type(value) is int), None)


def _shrink(values: dict[str, Any], depth: int) -> dict[str, Any]:
    num_layers, num_heads = _find(values, _LAYER_COUNTS) or 0, _find(values, _HEAD_COUNTS) or 4
    heads = num_heads if 1 < num_heads <= 9 else 4  # a small odd count is kept, since it tests uneven splits
    small: dict[str, Any] = {}
    for key, value in values.items():
        if key == "per_layer_config" and value:
            last = {int(index): own for index, own in value.items()}.get(num_layers - 1)
            small[key] = {depth - 1: _shrink(last, depth)} if last else {}
        elif isinstance(value, dict) and key != "id2label":
            small[key] = _shrink(value, depth)
        elif isinstance(value, float) and re.search("drop|jitter|noise", key):
            small[key] = 0.0
        elif isinstance(value, list):
            small[key] = _shrink_list(key, value, num_layers, depth)
        elif type(value) is int and re.fullmatch(_LAYER_COUNTS, key):
            small[key] = depth
        else:
            small[key] = _shrink_number(key, value, num_heads, heads) if type(value) is int else value
    _keep_consistent(small, values, depth)
    return small


def _shrink_number(key: str, value: int, num_heads: int, heads: int) -> int:
    if re.fullmatch(_HEAD_COUNTS, key):
        return heads
    if re.fullmatch(_KV_COUNTS, key):
        return value if heads == num_heads or value == 1 else heads if value == num_heads else 2
    if re.fullmatch(_WIDTHS, key):
        return heads * HEAD_SIZE
    if re.search(r"(token_id|token_index|_index)$", key) and value >= VOCABULARY:
        return 0 if "pad" in key else VOCABULARY - 1
    return next((min(value, ceiling) for pattern, ceiling in _CEILINGS.items() if re.fullmatch(pattern, key)), value)


def _shrink_list(key: str, items: list[Any], num_layers: int, depth: int) -> list[Any]:
    if key.endswith("token_id"):
        return [min(item, VOCABULARY - 1) for item in items]
    if len(items) == num_layers:  # one entry a layer: every kind stays, and so does the last layer's
        kinds = [item for index, item in enumerate(items) if item not in items[:index]]
        kept = [*(kinds * depth)[: depth - 1], items[-1]]
        return [_shrink_number(key, item, 0, 4) if type(item) is int else item for item in kept]
    if re.search("layer", key) and all(type(item) is int for item in items):
        return [item for item in items if item < depth]
    return items


def _keep_consistent(values: dict[str, Any], original: dict[str, Any], depth: int) -> None:
    """Sizes that a config stores although they follow from others."""
    if values.get("qk_rope_head_dim") and "qk_nope_head_dim" in values:
        values.pop("qk_head_dim", None)
        if values.get("head_dim"):
            is_rotary_part = original["head_dim"] == original["qk_rope_head_dim"]
            values["head_dim"] = values["qk_rope_head_dim"] + (0 if is_rotary_part else values["qk_nope_head_dim"])
    if values.get("attention_hidden_size"):
        values["attention_hidden_size"] = (
            original["attention_hidden_size"] // original["hidden_size"] * values["hidden_size"]
        )
        values.pop("attention_head_dim", None)
    width = values.get("hidden_size", 0) * (values.get("mamba_expand") or values.get("expand") or 2)
    for count, size in [
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("n_mamba_heads", "mamba_headdim"),
    ]:
        if count in values:
            values.update({count: width // HEAD_SIZE, size: HEAD_SIZE})
    if values.get("mamba_d_ssm"):
        values["mamba_d_ssm"] = width
    if "expand" in values and "head_dim" in values and "num_heads" in values:
        values["num_heads"] = width // values["head_dim"]
    if "attn_layer_period" in values:
        values.update(attn_layer_period=2, attn_layer_offset=1)
    if "attention_types" in values:
        values["attention_types"] = [[values["attention_types"][0][0], depth // len(values["attention_types"][0][0])]]
    if "mrope_section" in values:
        values["mrope_section"] = [2, 3, 3]
