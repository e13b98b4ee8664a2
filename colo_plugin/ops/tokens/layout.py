"""Where the tokens lie in a tensor, and which of them each rank holds. Pure arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from colo_plugin.tensor.layout import even_spans

FEWEST_TOKENS = 2  # for each rank; with one, a local part would be contiguous where the whole is not


class TokenLayout(NamedTuple):
    """`dim` has `outer x tokens x inner` entries, so that rows and tokens may be flattened into one dim."""

    dim: int
    sizes: tuple[int, ...]  # each rank's number of consecutive tokens
    outer: int = 1
    inner: int = 1

    @classmethod
    def even(cls, dim: int, length: int, num_ranks: int) -> TokenLayout:
        return cls(dim, tuple(stop - start for start, stop in even_spans(length, num_ranks)))

    @property
    def length(self) -> int:
        """Of `dim` in the whole tensor."""
        return self.outer * sum(self.sizes) * self.inner

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1

    def at(self, dim: int) -> TokenLayout:
        return self._replace(dim=dim)

    def whole_shape(self, local_shape: Sequence[int]) -> tuple[int, ...]:
        return (*local_shape[: self.dim], self.length, *local_shape[self.dim + 1 :])

    def local_shape(self, shape: Sequence[int], index: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.outer * self.sizes[index] * self.inner, *shape[self.dim + 1 :])

    def part(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        start, size = sum(self.sizes[:index]), self.sizes[index]
        if self.outer == 1:
            return whole.narrow(self.dim, start * self.inner, size * self.inner)
        rows = whole.unflatten(self.dim, (self.outer, -1))
        return rows.narrow(self.dim + 1, start * self.inner, size * self.inner).flatten(self.dim, self.dim + 1)

    def reshaped(self, shape: Sequence[int], new_shape: Sequence[int]) -> TokenLayout | None:
        """`None` if the tokens are spread over several dims of the new shape."""
        before = math.prod(shape[: self.dim]) * self.outer
        after = math.prod(shape[self.dim + 1 :]) * self.inner
        for dim in range(len(new_shape)) if before and after else ():
            outer, outer_rest = divmod(before, math.prod(new_shape[:dim]))
            inner, inner_rest = divmod(after, math.prod(new_shape[dim + 1 :]))
            if not outer_rest and not inner_rest:
                return TokenLayout(dim, self.sizes, outer, inner)
        return None

    def sliced(self, tokens: slice) -> tuple[TokenLayout, list[slice]] | None:
        """What is left, and each rank's part of the slice. `None` if that leaves a rank with too few."""
        start, stop, step = tokens.indices(self.length)
        if (start, stop, step) == (0, self.length, 1):
            return self, [slice(None)] * len(self.sizes)
        if step != 1 or not self.is_plain:
            return None
        spans = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        parts = [slice(max(start - first, 0), min(stop, last) - first) for first, last in spans]
        sizes = tuple(part.stop - part.start for part in parts)
        return (self._replace(sizes=sizes), parts) if min(sizes) >= FEWEST_TOKENS else None
