"""Which rank holds which elements. Pure arithmetic: nothing here communicates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

Spans = tuple[tuple[int, int], ...]  # (start, stop) pairs along one dim, stored one after another
Box = tuple[slice, ...]


def even_spans(length: int, count: int) -> list[tuple[int, int]]:
    """Cut `length` into `count` spans whose sizes differ by at most one, the larger first."""
    size, extra = divmod(length, count)
    return list(itertools.pairwise(index * size + min(index, extra) for index in range(count + 1)))


def span_length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def overlaps(left: Spans, right: Spans) -> list[tuple[slice, slice]]:
    """Where each common stretch lies in the storage of `left` and in that of `right`."""
    found, left_offset = [], 0
    for left_start, left_stop in left:
        right_offset = 0
        for right_start, right_stop in right:
            start, stop = max(left_start, right_start), min(left_stop, right_stop)
            if start < stop:
                here, there = left_offset + start - left_start, right_offset + start - right_start
                found.append((slice(here, here + stop - start), slice(there, there + stop - start)))
            right_offset += right_stop - right_start
        left_offset += left_stop - left_start
    return found


def common_boxes(left: Sequence[Spans], right: Sequence[Spans]) -> list[tuple[Box, Box]]:
    """The same for blocks with one `Spans` a dim."""
    pairs = itertools.product(*(overlaps(a, b) for a, b in zip(left, right, strict=True)))
    return [(tuple(a for a, _ in pair), tuple(b for _, b in pair)) for pair in pairs]


def whole_block(shape: Sequence[int]) -> tuple[Spans, ...]:
    return tuple(((0, length),) for length in shape)


def cut_block(value: torch.Tensor, block: Sequence[Spans]) -> torch.Tensor:
    """The part of a whole value that `block` names; a view where it is in one piece."""
    for dim, spans in enumerate(block):
        parts = [value.narrow(dim, start, stop - start) for start, stop in spans]
        value = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return value


def paste_block(whole: torch.Tensor, block: Sequence[Spans], values: torch.Tensor) -> None:
    """The inverse of `cut_block`: writes a block's values, flat or in its shape, to their place in `whole`."""
    values = values.reshape(tuple(map(span_length, block)))
    for here, there in common_boxes(block, whole_block(whole.shape)):
        whole[there] = values[here]


@dataclass(frozen=True)
class Replicate:
    """Every rank along this axis holds the same values."""


@dataclass(frozen=True)
class Partial:
    """The value is the sum over the ranks along this axis."""


@dataclass(frozen=True)
class Shard:
    """`dim` is cut along this axis: evenly, or into the given spans for each rank.

    Two ranks may list the same span (a shared KV head); the first of them owns it.
    """

    dim: int
    spans: tuple[Spans, ...] | None = None


Placement = Shard | Replicate | Partial


class ProcessMesh:
    """An n-dimensional list of ranks, in any order, on any subset of the world."""

    def __init__(self, ranks: Sequence[Any], dim_names: Sequence[str]) -> None:
        grid = torch.tensor(ranks)
        self.shape = tuple(grid.shape)
        self.ranks = tuple(grid.flatten().tolist())
        self.dim_names = tuple(dim_names)
        if len(self.dim_names) != grid.dim():
            raise ValueError(f"A mesh with {grid.dim()} axes needs as many names, not {list(dim_names)}.")
        if not self.ranks or len(set(self.ranks)) != len(self.ranks) or min(self.ranks) < 0:
            raise ValueError(f"A mesh needs distinct ranks, none negative, not {ranks}.")
        self.coordinates = dict(zip(self.ranks, itertools.product(*map(range, self.shape)), strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.ranks))

    def __repr__(self) -> str:
        return f"ProcessMesh({torch.tensor(self.ranks).view(self.shape).tolist()}, {list(self.dim_names)})"


@dataclass(frozen=True)
class TensorLayout:
    """A whole shape, a mesh, and one placement for each of its axes."""

    shape: tuple[int, ...]
    mesh: ProcessMesh
    placements: tuple[Placement, ...]

    def __post_init__(self) -> None:
        if len(self.placements) != len(self.mesh.shape):
            raise ValueError(f"{self.mesh} needs one placement an axis, not {list(self.placements)}.")
        ndim = len(self.shape)
        if any(isinstance(p, Shard) and not -ndim <= p.dim < ndim for p in self.placements):
            raise ValueError(f"{list(self.placements)} names a dim that shape {self.shape} lacks.")
        positive = [Shard(p.dim % ndim, p.spans) if isinstance(p, Shard) else p for p in self.placements]
        object.__setattr__(self, "placements", tuple(positive))

    @cached_property
    def is_whole(self) -> bool:
        """Whether every rank of the mesh holds the whole value."""
        return all(p == Replicate() or size == 1 for p, size in zip(self.placements, self.mesh.shape, strict=True))

    def replicated(self) -> TensorLayout:
        return TensorLayout(self.shape, self.mesh, (Replicate(),) * len(self.placements))

    def block(self, rank: int) -> tuple[Spans, ...]:
        """What `rank` holds, as spans along each dim."""
        block = list(whole_block(self.shape))
        for placement, size, index in zip(self.placements, self.mesh.shape, self.mesh.coordinates[rank], strict=True):
            if isinstance(placement, Shard):
                offset, length = block[placement.dim][0][0], span_length(block[placement.dim])
                spans = placement.spans[index] if placement.spans else (even_spans(length, size)[index],)
                block[placement.dim] = tuple((offset + start, offset + stop) for start, stop in spans)
        return tuple(block)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(map(span_length, self.block(rank))) if rank in self.mesh.coordinates else (0,)

    def term(self, rank: int) -> tuple[int, ...]:
        """Which term of the pending sum `rank` holds."""
        return tuple(i for p, i in zip(self.placements, self.mesh.coordinates[rank], strict=True) if p == Partial())
