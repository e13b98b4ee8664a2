"""The sizes of a chunk. Pure arithmetic, shared with the planner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

ASSUMED_STATES = 2  # Adam's two moments


class Footprint(NamedTuple):
    """In bytes: weights, gradient, and master weights and moments."""

    weights: int
    gradient: int
    optimizer: int

    @classmethod
    def of(cls, numel: int, itemsize: int, is_trainable: bool) -> Footprint:
        step_bytes = numel * max(itemsize, 4) * is_trainable
        return cls(numel * itemsize, step_bytes, step_bytes * (ASSUMED_STATES + (itemsize < 4)))

    @classmethod
    def total(cls, footprints: Iterable[Footprint]) -> Footprint:
        return cls(*map(sum, zip(cls(0, 0, 0), *footprints, strict=True)))

    def at_rest(self, zero_stage: int, num_shards: int) -> Footprint:
        """What one rank holds of this whole between microbatches."""
        return Footprint(
            self.weights // (num_shards if zero_stage >= 3 else 1),
            self.gradient // (num_shards if zero_stage >= 2 else 1),
            self.optimizer // (num_shards if zero_stage >= 1 else 1),
        )


def working_bytes(chunks: Sequence[Footprint], zero_stage: int) -> int:
    """The room in which no weight or gradient has to move more often than its ZeRO stage demands."""
    weights = sorted(chunk.weights for chunk in chunks)
    gradients = sorted(chunk.gradient for chunk in chunks)
    return sum(weights[-2:] if zero_stage == 3 else weights) + sum(gradients[-3:] if zero_stage >= 2 else gradients)
