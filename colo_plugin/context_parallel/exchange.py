"""Ulysses' two all-to-alls, each the other's adjoint. Tensors are (rows, heads, tokens, features).

They travel with the tokens outermost, so whole rows need no copy before they are sent or after they arrive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from colo_plugin.ops.sequence import InFlight
from colo_plugin.params.token_group import TokenGroup

_TOKENS_FIRST = (2, 0, 1, 3)
_TOKENS_THIRD = (1, 2, 0, 3)


class Route(NamedTuple):
    """Each rank's number of tokens, and its heads."""

    sizes: Sequence[int]
    heads: Sequence[range]

    def counts(self, index: int, width: int) -> tuple[list[int], list[int]]:
        """The elements that one rank has for each other: of its own tokens, and of its own heads."""
        of_tokens = [self.sizes[index] * len(heads) * width for heads in self.heads]
        return of_tokens, [size * len(self.heads[index]) * width for size in self.sizes]


def _blocks(flat: torch.Tensor, x: torch.Tensor, route: Route, counts: list[int]) -> list[tuple[torch.Tensor, ...]]:
    """For each rank, its heads of `x`, which has this rank's tokens, and their place in `flat`."""
    parts = [x[:, heads.start : heads.stop].permute(_TOKENS_FIRST) for heads in route.heads]
    return [(part, block.view(part.shape)) for part, block in zip(parts, flat.split(counts), strict=True)]


def _start_to_heads(x: torch.Tensor, route: Route, group: TokenGroup) -> InFlight:
    index = group.ranks.index
    num_rows, _, _, width = x.shape
    of_tokens, of_heads = route.counts(index, num_rows * width)
    outgoing = x.new_empty(sum(of_tokens))
    for part, block in _blocks(outgoing, x, route, of_tokens):
        block.copy_(part)
    whole = x.new_empty(sum(route.sizes), num_rows, len(route.heads[index]), width)
    pending = group.ranks.all_to_all(whole.view(-1), outgoing, of_heads, of_tokens)

    def finish() -> torch.Tensor:
        pending.wait()
        return whole.permute(_TOKENS_THIRD).detach()

    return finish


def _start_to_tokens(x: torch.Tensor, route: Route, group: TokenGroup) -> InFlight:
    index = group.ranks.index
    num_rows, _, _, width = x.shape
    of_tokens, of_heads = route.counts(index, num_rows * width)
    incoming = x.new_empty(sum(of_tokens))
    pending = group.ranks.all_to_all(incoming, x.permute(_TOKENS_FIRST).contiguous().view(-1), of_tokens, of_heads)
    num_heads = max(heads.stop for heads in route.heads)
    is_shared = sum(map(len, route.heads)) > num_heads

    def finish() -> torch.Tensor:
        pending.wait()
        allocate = incoming.new_zeros if is_shared else incoming.new_empty
        own = allocate(num_rows, route.sizes[index], num_heads, width).transpose(1, 2)
        for part, block in _blocks(incoming, own, route, of_tokens):
            (part.add_ if is_shared else part.copy_)(block)
        return own.detach()

    return finish


def _exchange(
    to_heads: bool, routes: Sequence[Route], group: TokenGroup, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    group.barrier(f"{'entering' if to_heads else 'leaving'} attention over {sum(routes[0].sizes)} tokens")
    start = _start_to_heads if to_heads else _start_to_tokens
    in_flight = [start(x, route, group) for x, route in zip(tensors, routes, strict=True)]
    return tuple(finish() for finish in in_flight)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, to_heads: bool, routes: Sequence[Route], group: TokenGroup, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.way_back = (not to_heads, routes, group)
        # Recomputation stops at the last saved tensor, and a rank with no head saves none in attention.
        ctx.save_for_backward(tensors[0].new_empty(0))
        return _exchange(to_heads, routes, group, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors  # so that recomputation starts here on every rank, if it has not yet
        to_heads, routes, group = ctx.way_back
        return None, None, None, *_exchange(to_heads, routes, group, grads)


def to_heads(tensors: Sequence[torch.Tensor], routes: Sequence[Route], group: TokenGroup) -> tuple[torch.Tensor, ...]:
    """From this rank's tokens of all the heads, to all the tokens of its own heads."""
    return _AllToAll.apply(True, routes, group, *tensors)


def to_tokens(x: torch.Tensor, route: Route, group: TokenGroup) -> torch.Tensor:
    return _AllToAll.apply(False, [route], group, x)[0]
