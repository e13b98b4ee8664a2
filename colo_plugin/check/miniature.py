"""Builds a model from its config, at full size or shrunk to a few megabytes with its architecture kept."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn

from colo_plugin.hf.models.images import PATCHES_A_SIDE

HEAD_SIZE = 16
VOCABULARY = 131
NUM_WORDS = 126  # the ids above them are special
_PLACEHOLDERS = {"image": 129, "video": 128, "audio": 127, "vision_start": 126}
_EXPERT_COUNTS = r"(num|n)_(local_|routed_)?experts|moe_num_experts"
_EXPERT_CHOICES = r"num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts"
# The widths at which a vision tower hands its features to the text model.
_HANDOVER_WIDTHS = r"(out|text)_hidden_size|projection_dim|projector_(in|out)put_dim|vision_output_dim"
_LAYER_COUNTS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|depth"
_HEAD_COUNTS = r"(num|n)_(attention_|decoder_attention_)?heads?|(de|en)coder_attention_heads"
_KV_COUNTS = r"(\w+_)?num_(\w+_)?(key_value|kv)_heads|kv_n_heads"
_WIDTHS = (
    r"hidden_size|d_model|n_embe?d|emb_dim|(embed_)?dim|word_embed_proj_dim|lru_width"
    r"|(input_|output_)?embedding_(size|dim)|adapter_(in_dim|input_size|out_dim)"
)
_CEILINGS = {
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|n_inner|hidden_dim|intermediate_size_mlp)": 96,
    rf"{_EXPERT_COUNTS}|zero_expert_num": 4,
    _EXPERT_CHOICES: 2,
    r"n_group|num_expert_group|topk_group|(mamba_)?n_groups": 1,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers": 1,
    r".*_lora_rank|hidden_size_per_layer_input|laurel_rank|(mamba_)?d_state|(ssm_)?state_size|(mamba_)?chunk_size": 16,
    r"(global_|v_|swa_|swa_v_|attention_|linear_(\w+_)?)?head_dim|d_kv|d_head|kv_channels|qk_nope_head_dim": HEAD_SIZE,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"linear_num_(key_|value_)?heads|index_n_heads": 4,
    r"index(er)?_head_dim|hc_lowrank": 32,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"n_positions|max_seq_len": 256,
    r"mm_tokens_per_image|resampler_n_latents": 4,
    r"scale_factor|index_num_heads": 2,
    r"sliding_window|attention_chunk_size": 8,  # shorter than a row
    r"num_nextn_predict_layers|num_mtp_layers": 0,
}  # fmt: skip


def build_model(config: Any, dtype: torch.dtype = torch.float32, with_vision: bool = False) -> nn.Module:
    """Where a type has both a text model and a vision-language model, `with_vision` picks the second."""
    kinds = [transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM]
    if _is_conditional(config):
        kinds.insert(0, kinds.pop(1))
    kinds.insert(0 if with_vision else len(kinds), transformers.AutoModelForImageTextToText)
    for kind in kinds:
        if type(config) in kind._model_mapping:
            return kind.from_config(config, dtype=dtype)
    raise ValueError(f"transformers has no language or vision-language model for the type {config.model_type!r}.")


def has_optional_vision(config: Any) -> bool:
    """Whether the checkpoint has a vision tower that AutoModelForCausalLM would leave out."""
    kinds = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
    text, vision = (kind._model_mapping.get(type(config), None) for kind in kinds)
    return _is_conditional(config) and None not in (text, vision) and text is not vision


def has_experts(config: Any) -> bool:
    """Of any kind. Some configs count experts that they leave off, so the built model decides."""
    try:
        with torch.device("meta"):
            model = build_model(shrink_config(config, depth=4))
    except Exception:  # any model's own code may raise anything
        values = config.to_dict()
        return (_find(values.get("text_config") or values, _EXPERT_COUNTS) or 0) > 1
    kinds = {type(module).__name__ for module in model.modules()}
    routes = any(re.search(r"(Experts?|Router|MoE|Moe|MoeBlock)$", kind) for kind in kinds)
    return routes or any(".experts." in name for name, _ in model.named_parameters())


def _is_conditional(config: Any) -> bool:
    return any("ConditionalGeneration" in name for name in getattr(config, "architectures", None) or ())


def shrink_config(config: Any, depth: int, routes_to_all_experts: bool = False) -> Any:
    original = config.to_dict()
    values = _shrink(copy.deepcopy(original), depth)
    if isinstance(values.get("vision_config"), dict):
        _fit_vision(values, original, depth)
    if routes_to_all_experts:
        _route_to_all_experts(values)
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
    if (kind := re.sub(r"_token_(id|index)$", "", key)) != key and kind in _PLACEHOLDERS:
        return _PLACEHOLDERS[kind]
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
    for key in ("index_layers", "kv_source_layers"):  # numbers of layers, which the config picks again by their types
        values.pop(key, None)
    if "mrope_section" in values:
        values["mrope_section"] = _mrope_section(values)


def _mrope_section(rope: dict[str, Any]) -> list[int]:
    """How a head's rotary frequencies divide among time, height and width."""
    return [2, 1, 1] if rope.get("partial_rotary_factor") == 0.5 else [2, 3, 3]


def _fit_vision(values: dict[str, Any], original: dict[str, Any], depth: int) -> None:
    """Give the vision tower small images, and the text model's new width where the two meet."""
    vision = values["vision_config"]
    width = _find(values.get("text_config") or values, _WIDTHS)
    for key, value in original["vision_config"].items():
        is_output = key == "hidden_size" and "embed_dim" in vision
        if is_output or re.fullmatch(_HANDOVER_WIDTHS, key):
            vision[key] = width
        elif key.endswith("_indexes") and value:  # the layers that attend fully, or that feed the text model
            vision[key] = list(range(1, depth, 2))
    if "projection_dim" in values:
        values["projection_dim"] = width
    if "pixel_shuffle_ratio" in vision:  # Llama 4 stores the width of shuffled patches as its MLP's
        vision["intermediate_size"] = int(vision["hidden_size"] / vision["pixel_shuffle_ratio"] ** 2)
    rope = (values.get("text_config") or values).get("rope_parameters")
    if "temporal_patch_size" in vision and rope and "rope_theta" in rope:
        rope["mrope_section"] = _mrope_section(rope)  # the model's own default suits only full-size heads
    patch = vision.get("patch_size")
    if "image_size" in vision and patch:
        size = PATCHES_A_SIDE * (patch if isinstance(patch, int) else patch[0])
        vision["image_size"] = [size, size] if isinstance(vision["image_size"], list | tuple) else size
        if "image_grid_pinpoints" in values:
            values["image_grid_pinpoints"] = [[size, size]]
    if isinstance(layers := original.get("vision_feature_layer"), list):
        values["vision_feature_layer"] = [max(-depth, min(layer, depth)) for layer in layers]


def _route_to_all_experts(values: dict[str, Any]) -> None:
    num_experts = _find(values, _EXPERT_COUNTS)
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("id2label", "per_layer_config"):  # their keys are numbers
            _route_to_all_experts(value)
        elif num_experts and type(value) is int and re.fullmatch(_EXPERT_CHOICES, key):
            values[key] = num_experts
