"""Tensor-parallel plans, as data. A pattern matches the end of a module's name.

A wrong entry cannot train a wrong model: a region that fails its probe runs gathered, which is exact but slower.
"""

from __future__ import annotations

from typing import Any


def _style(style: str, names: str) -> list[tuple[str, str]]:
    return [(name, style) for name in names.split()]


# Fused projections. A model's own plan can only gather these, so ours comes first.
_FUSED = [
    *_style("qkv", "c_attn qkv_proj Wqkv"),
    *_style("qkv", "attn.qkv"),  # Qwen-VL's tower
    *_style("grouped_qkv", "query_key_value"),
    *_style("packed_colwise", "gate_up_proj input_linear"),
]

# The usual names, which complete a thin plan and stand in for a missing one.
_USUAL = [
    *_style("colwise", "q_proj k_proj v_proj q_b_proj kv_b_proj gate_proj up_proj fc1 fc_in dense_h_to_4h w1 w3"),
    *_style("rowwise", "o_proj out_proj down_proj fc2 fc_out dense_4h_to_h w2 output_linear"),
    *_style("colwise", "c_fc"),  # GPT-2
    *_style("rowwise", "c_proj"),
    *_style("rowwise", "self_attention.dense self_attn.dense attention.dense"),  # Bloom, Falcon, GPT-NeoX
    *_style("colwise", "self.query self.key self.value intermediate.dense q_lin k_lin v_lin lin1"),  # BERT
    *_style("rowwise", "output.dense out_lin lin2"),
    *_style("colwise", "*Attention.q *Attention.k *Attention.v wi wi_0 wi_1"),  # T5
    *_style("rowwise", "*Attention.o wo"),
    *_style("colwise", "linear_fc1"),  # Qwen-VL's tower
    *_style("rowwise", "linear_fc2 attn.proj"),
]


def styles_for(config: Any, given: dict[str, str]) -> list[tuple[str, str]]:
    """The user's plan, then fused layers, then the model's own plan, then the usual names."""
    own = getattr(config, "base_model_tp_plan", None) or {}
    plain = [(pattern, style) for pattern, style in own.items() if style in ("colwise", "rowwise")]
    return [*given.items(), *_FUSED, *plain, *_USUAL]
