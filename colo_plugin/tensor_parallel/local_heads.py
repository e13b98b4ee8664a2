"""Patches an attention module's head counts to this rank's, so that its own forward runs on the local heads."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import LocalView
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Slot, wrap_forward
from colo_plugin.tensor_parallel.heads import HeadShare
from colo_plugin.tensor_parallel.plan import HEAD_COUNTS

_KV_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_WIDTHS = ("hidden_size", "embed_dim", "split_size", "all_head_size", "inner_dim", "dim")
PER_HEAD_ARGUMENTS = ("position_bias", "alibi", "attention_mask", "mask")


class _ConfigView:
    def __init__(self, config: object, overrides: dict[str, int]) -> None:
        vars(self).update(overrides, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def localize(attention: nn.Module, share: HeadShare, width: int, patches: Patches) -> None:
    heads, kv_heads, size = share.num_local_heads, share.num_local_kv_heads, width // share.num_heads
    changes = {
        **dict.fromkeys(HEAD_COUNTS, (share.num_heads, heads)),
        **dict.fromkeys(_KV_COUNTS, (share.num_kv_heads, kv_heads)),
        **dict.fromkeys(_WIDTHS, (width, heads * size)),
        "kv_dim": (share.num_kv_heads * size, kv_heads * size),
        "num_key_value_groups": (share.num_heads // share.num_kv_heads, heads // kv_heads),
    }
    own_heads = slice(*share.queries)
    for module in attention.modules():
        attributes = vars(module)
        for name, (whole, local) in changes.items():
            if isinstance(attributes.get(name), int) and attributes[name] == whole:
                patches.set(module, name, local)
        if "config" in attributes:
            counts = {name: changes[name][1] for name in (*HEAD_COUNTS, *_KV_COUNTS)}
            patches.set(module, "config", _ConfigView(attributes["config"], counts))
        if sinks := params_of(module).get("sinks"):
            patches.set(sinks, "view", LocalView(rows=own_heads))
        if isinstance(module, nn.Embedding) and module.embedding_dim == share.num_heads:  # a relative position bias
            wrap_forward(module, Slot.TENSOR_PARALLEL, lambda forward, ids: forward(ids)[..., own_heads], patches)


def own_heads_of(name: str, value: torch.Tensor, share: HeadShare, batch_size: int) -> torch.Tensor:
    """This rank's part of a bias shaped (batch, heads, ...), (batch x heads, ...) or (heads, ...)."""
    if value.dim() == 3 and len(value) == share.num_heads and "mask" not in name:  # a mask's first dim is the batch
        return value[slice(*share.queries)]
    if value.dim() == 4 and value.shape[1] == share.num_heads:
        return value[:, slice(*share.queries)]
    if value.dim() == 3 and len(value) == batch_size * share.num_heads:
        return value.unflatten(0, (batch_size, -1))[:, slice(*share.queries)].flatten(0, 1)
    return value
