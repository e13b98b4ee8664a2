"""Which chunks keep their optimizer state on the device. Pure arithmetic, shared with the planner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

ASSUMED_STATES = 2  # Adam's two moments


class Footprint(NamedTuple):
    """One chunk's sizes in bytes: whole weights, whole gradient, and the whole of its master weights and moments."""

    weights: int
    gradient: int
    optimizer: int

    @classmethod
    def of(cls, numel: int, itemsize: int, is_trainable: bool) -> Footprint:
        step_bytes = numel * max(itemsize, 4) * is_trainable
        return cls(numel * itemsize, step_bytes, step_bytes * (ASSUMED_STATES + (itemsize < 4)))

    def at_rest(self, stage: int, dp: int) -> Footprint:
        """What one rank holds between microbatches."""
        return Footprint(*(size // dp if stage >= first else size for size, first in zip(self, (3, 2, 1), strict=True)))


def working_bytes(chunks: Sequence[Footprint], stage: int) -> int:
    """The room in which no weight or gradient has to move more often than its ZeRO stage demands."""
    weights, gradients = sorted(chunk.weights for chunk in chunks), sorted(chunk.gradient for chunk in chunks)
    return sum(weights[-2:] if stage == 3 else weights) + sum(gradients[-3:] if stage >= 2 else gradients)


def fit_on_device(chunks: Sequence[Footprint], stage: int, dp: int, room: int) -> list[bool]:
    """Weights and gradients come first. Homes take what is left."""
    room -= working_bytes(chunks, stage)
    fits = []
    for chunk in chunks:
        held = chunk.at_rest(stage, dp)
        extra = held.optimizer + held.gradient * (stage >= 2) + held.weights * (stage == 3)
        fits.append(extra <= room)
        room -= extra * fits[-1]
    return fits
