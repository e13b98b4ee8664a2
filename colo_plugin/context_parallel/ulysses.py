"""Ulysses attention: an all-to-all gives each rank the full sequence for some heads, and a second one undoes it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from colo_plugin.context_parallel.exchange import Route, to_heads, to_tokens
from colo_plugin.context_parallel.heads import Heads, deal_heads
from colo_plugin.context_parallel.kernel import Attention, heads_of
from colo_plugin.ops.linear import compute_dtype
from colo_plugin.ops.tokens.collectives import shared
from colo_plugin.ops.tokens.shard import TokenShard, whole_of

LONGEST_PROBE = 4096  # tokens; it takes all the heads


def attend(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_known: bool
) -> torch.Tensor:
    """A function that `is_known` treats each head by itself. Any other has to show that, or gets all the heads."""
    attention = attention.with_values(whole_of)  # a model may compute a bias or a mask from the tokens
    num_heads, num_kv_heads = query.shape[1], key.shape[1]
    if isinstance(query, TokenShard) and _has_plain_tokens(query):
        dealt = deal_heads(num_heads, num_kv_heads, query.group.ranks.size)
        # A script's function may treat heads differently only in some layers, or beyond a window.
        length = 8 if attention.can_tile else min(2 ** (query.shape[2] - 1).bit_length(), LONGEST_PROBE)
        kind: Any = (attention.function, id(attention.module), num_heads, length)
        verdicts = query.group.keeps_heads_apart
        if not is_known and kind not in verdicts:
            verdicts[kind] = attention.keeps_heads_apart(query, key, value, dealt, length)
        if is_known or verdicts[kind]:
            return _on_own_heads(attention, query, key, value, dealt)
    name = getattr(attention.function, "__name__", "attention")
    query, key, value = (x.whole(name) if isinstance(x, TokenShard) else x for x in (query, key, value))
    return attention.run([query, key, value], deal_heads(num_heads, num_kv_heads, 1)[0], num_heads)


def _has_plain_tokens(x: torch.Tensor) -> bool:
    return isinstance(x, TokenShard) and x.tokens.dim == 2 and x.tokens.is_plain


def _on_own_heads(
    attention: Attention, query: TokenShard, key: torch.Tensor, value: torch.Tensor, dealt: list[Heads]
) -> torch.Tensor:
    group = query.group
    own = dealt[group.ranks.index]
    attention = attention.with_values(lambda x: shared(x, group))
    route = Route(query.tokens.sizes, [heads.queries for heads in dealt])
    if isinstance(key, TokenShard) and isinstance(value, TokenShard) and all(map(_has_plain_tokens, (key, value))):
        routes = [route, *(Route(x.tokens.sizes, [heads.kv for heads in dealt]) for x in (key, value))]
        queries, keys, values = to_heads([query.local, key.local, value.local], routes, group)
    else:
        (queries,) = to_heads([query.local], [route], group)
        _, keys, values = heads_of([queries, *(shared(whole_of(x), group) for x in (key, value))], own)
    has_dropout = bool(attention.options.get("dropout"))
    with group.forked_rng() if has_dropout else nullcontext():
        if own.queries:
            output = attention.run([queries, keys, values], own, query.shape[1]).transpose(1, 2)
        else:
            output = _without_heads(attention, queries, keys, values)
    # A kernel may widen its result, which a rank with no head cannot know.
    output = output.to(compute_dtype(values))
    return query.like(to_tokens(output, route, group)).transpose(1, 2)


def _without_heads(
    attention: Attention, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """An empty result. It depends on all that the other ranks' results do, so that backward takes the same path."""
    given = (queries, keys, values, attention.mask, *attention.options.values())
    nothing = sum(x[..., :0].sum() for x in given if isinstance(x, torch.Tensor) and x.requires_grad and x.dim())
    return queries.new_zeros(*queries.shape[:3], values.shape[3]) + nothing
