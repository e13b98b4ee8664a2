"""Picks a `TokenShard`'s tokens by a mask, as a loss picks the labelled ones, and shares them out evenly again."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from colo_plugin.ops.tokens.layout import FEWEST_TOKENS, TokenLayout
from colo_plugin.params.token_group import TokenGroup


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: TokenGroup) -> torch.Tensor:
        ctx.way_back = (received, sent, group)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        group.barrier("sharing out the tokens that a mask has picked")
        group.ranks.all_to_all(result, rows.contiguous(), received, sent).wait()
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


def select(shard: Any, mask: torch.Tensor) -> Any:
    """`shard[mask]`, for a whole mask whose last dim is that of the tokens."""
    tokens, ranks = shard.tokens, shard.group.ranks
    if not tokens.is_plain or mask.shape != shard.shape[: tokens.dim + 1]:
        return NotImplemented
    holders = torch.repeat_interleave(torch.arange(ranks.size), torch.tensor(tokens.sizes))
    sources = holders.expand(mask.shape)[mask.cpu()]  # of each picked token, in the result's order
    if len(sources) < FEWEST_TOKENS * ranks.size:
        return NotImplemented
    picked = TokenLayout.even(0, len(sources), ranks.size)
    spans = itertools.pairwise(itertools.accumulate(picked.sizes, initial=0))
    by_target = [sources[start:stop] for start, stop in spans]
    mine = by_target[ranks.index]
    sent = [int((each == ranks.index).sum()) for each in by_target]
    received = mine.bincount(minlength=ranks.size).tolist()
    rows = _AllToAll.apply(shard.local[shard.own_part(mask, tokens.dim)], sent, received, shard.group)
    return shard.like(rows[mine.argsort(stable=True).argsort().to(rows.device)], picked)
