"""An attention mask that is a rule and not a matrix, and attention under it, a tile at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from colo_plugin.context_parallel.tiles import Pattern, Tile, plan_tiles
from colo_plugin.tensor.deferred import Deferred

Sees = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # by row, query and key; they broadcast
Kernel = Callable[..., torch.Tensor]  # of queries, keys, values and a mask; it gives (rows, tokens, heads, features)
_HEIGHTS = {"cpu": 256, "cuda": 2048}  # of a masked tile; a GPU needs that many queries to be busy
_MOST_SCORES = 2**28  # of a tile, where the kernel keeps them all


class MaskRule:
    """Who sees whom. `block(row, queries, keys)` makes one tile's mask, in the form that the kernel takes."""

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        device: torch.device,
        block: Callable[[int, slice, slice], torch.Tensor],
        sees: Sees | None,
        padding: torch.Tensor | None,
    ) -> None:
        """`sees` leaves out the padding. Give it only if each query sees a run of keys with itself among them."""
        self.num_rows, _, self.num_queries, self.num_keys = shape
        self.device = device
        self.block = block
        self.sees = sees
        self.padding = padding
        self._tiles: dict[tuple[int, bool], list[list[Tile]]] = {}

    def tiles(self, height: int, needs_masks: bool) -> list[list[Tile]]:
        """Each row's."""
        if (key := (height, needs_masks)) not in self._tiles:
            self._tiles[key] = [
                plan_tiles(first, last, self.num_keys, height, needs_masks or has_gaps)
                for first, last, has_gaps in self._spans
            ]
        return self._tiles[key]

    @cached_property
    def _spans(self) -> list[tuple[np.ndarray, np.ndarray, bool]]:
        """For each row: each query's first and last key, and whether some between them may be hidden."""
        if self.sees is None:
            everything = (np.zeros(self.num_queries, int), np.full(self.num_queries, self.num_keys - 1), True)
            return [everything] * self.num_rows
        firsts, lasts = (self._farthest_seen(edge).cpu().numpy() for edge in (0, self.num_keys - 1))
        if self.padding is None:
            return [(first, last, False) for first, last in zip(firsts, lasts, strict=True)]
        return list(map(_without_padding, firsts, lasts, self.padding.cpu().numpy()))

    def _farthest_seen(self, edge: int) -> torch.Tensor:
        """By bisection, from each query towards the key `edge`."""
        assert self.sees is not None
        rows = torch.arange(self.num_rows, device=self.device).unsqueeze(1)
        queries = torch.arange(self.num_queries, device=self.device).expand(self.num_rows, -1)
        seen = queries
        for power in reversed(range(self.num_keys.bit_length())):
            further = (seen + (2**power if edge else -(2**power))).clamp(0, self.num_keys - 1)
            seen = torch.where(self.sees(rows, queries, further), further, seen)
        return seen


def _without_padding(first: np.ndarray, last: np.ndarray, is_token: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """A query that sees only padding ends with its first key after its last."""
    positions = np.arange(len(is_token))
    next_token = np.minimum.accumulate(np.where(is_token, positions, len(is_token))[::-1])[::-1]
    previous_token = np.maximum.accumulate(np.where(is_token, positions, -1))
    has_gaps = previous_token[-1] - next_token[0] + 1 != is_token.sum()
    return next_token[first], previous_token[last], bool(has_gaps)


class LazyMask(Deferred):
    """Any code but the attention in here gets the dense mask."""

    rule: MaskRule

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.detach.default:
            return Deferred.__torch_dispatch__(func, types, args, kwargs)
        (mask,) = args  # checkpointing detaches a layer's inputs, and has to recompute the same tiles
        alias = cls(mask.shape, mask.dtype, mask.device, mask.source)
        alias.rule = mask.rule
        return alias


class _Take(torch.autograd.Function):
    """Gives a tile's keys, and all of them for the next tile. Backward then adds every tile into one gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, keys: slice) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.keys = keys
        ctx.shape = x.shape
        return x[:, :, keys].detach(), x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, total: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if grad is not None:
            total = grad.new_zeros(ctx.shape) if total is None else total
            total[:, :, ctx.keys] += grad
        return total, None


def attend_in_tiles(
    kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: LazyMask
) -> torch.Tensor:
    """A boolean mask is for a fused kernel, which can do without one on a whole document."""
    rule, is_fused = mask.rule, mask.dtype == torch.bool
    height = _HEIGHTS[query.device.type]
    if not is_fused:
        height = max(min(height, _MOST_SCORES // (query.shape[1] * rule.num_keys)), 1)
    rows = zip(query.split(1), key.split(1), value.split(1), rule.tiles(height, not is_fused), strict=True)
    outputs = [output for row, parts in enumerate(rows) for output in _attend_row(kernel, rule, row, *parts)]
    return torch.cat(outputs, 1).view(len(query), query.shape[2], *outputs[0].shape[2:])


def _attend_row(
    kernel: Kernel,
    rule: MaskRule,
    row: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tiles: list[Tile],
) -> list[torch.Tensor]:
    def masked(tile: Tile, *tensors: torch.Tensor) -> torch.Tensor:
        return kernel(*tensors, rule.block(row, tile.queries, tile.keys))

    outputs = []
    for tile, queries in zip(tiles, query.split([t.queries.stop - t.queries.start for t in tiles], 2), strict=True):
        keys, key = _Take.apply(key, tile.keys)
        values, value = _Take.apply(value, tile.keys)
        if tile.pattern != Pattern.MASKED:
            outputs.append(kernel(queries, keys, values, None, is_causal=tile.pattern == Pattern.CAUSAL))
        elif torch.is_grad_enabled():  # or the graph would keep every tile's mask
            outputs.append(checkpoint(partial(masked, tile), queries, keys, values, use_reentrant=False))
        else:
            outputs.append(masked(tile, queries, keys, values))
    return outputs
