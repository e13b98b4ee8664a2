"""The order in which layers are used, learned from the last cycle."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from colo_plugin.memory.stateful import StatefulTensor
from colo_plugin.zero.chunk import Chunk

Size = tuple[int, ...]  # a batch's tokens, and its sequence length


@dataclass(eq=False)
class Unit:
    """The chunks that are gathered together."""

    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Visit:
    """One uninterrupted use of a unit: of its weights, its gradients, or both."""

    unit: Unit
    reads: bool = False
    writes: bool = False
    is_idle: bool = True  # so far, only its boundary was passed

    def tensors(self) -> list[StatefulTensor]:
        weights = [chunk.weights.gathered for chunk in self.unit.chunks if self.reads]
        gradients = [chunk.gradient.working for chunk in self.unit.chunks if self.writes]
        return [*weights, *gradients]


@dataclass
class AccessTrace:
    """The visits of the last cycle, and how far this one has followed them.

    A cycle is a training step, or one forward pass of evaluation.
    """

    known: list[Visit] = field(default_factory=list)  # from the last cycle; empty during warm-up
    seen: list[Visit] = field(default_factory=list)
    uses: list[list[StatefulTensor]] = field(default_factory=list)
    position: int = -1
    # Chunks whose weights were needed in the stored dtype: in this cycle, and in it or the last.
    read_uncast: set[Chunk] = field(default_factory=set)
    stay_uncast: set[Chunk] = field(default_factory=set)
    batch: Size = (0, 0)  # of the latest forward pass
    # The largest batch of each unit, since one that was skipped has not met the largest of all.
    recorded: dict[Unit, Size] = field(default_factory=dict)
    met: dict[Unit, Size] = field(default_factory=dict)  # with this cycle's

    def _batch_of(self, unit: Unit, is_backward: bool) -> Size:
        """In a pipeline, a backward pass may belong to any batch that the unit has met."""
        largest = self.met.get(unit, self.batch)
        return largest if is_backward else tuple(map(max, largest, self.batch))

    def note_use(self, unit: Unit, is_backward: bool) -> None:
        self.met[unit] = self._batch_of(unit, is_backward)

    def growth(self, unit: Unit, is_backward: bool) -> float:
        """How many times more memory the unit may take than its record shows."""
        if not self.known:
            return 1.0
        if unit not in self.recorded:  # its first forecast is the worst of the others'
            self.recorded[unit] = tuple(map(min, self.batch, *self.recorded.values()))
        # Both factors count, since attention may grow with the square of the length.
        sizes = zip(self._batch_of(unit, is_backward), self.recorded[unit], strict=True)
        return math.prod(max(now / max(was, 1), 1) for now, was in sizes)

    def note_uncast(self, chunk: Chunk) -> None:
        self.read_uncast.add(chunk)
        self.stay_uncast.add(chunk)

    def advance(self, unit: Unit) -> Visit:
        self.seen.append(Visit(unit))
        later = range(self.position + 1, len(self.known))
        self.position = next((index for index in later if self.known[index].unit is unit), self.position)
        return self.seen[-1]

    def upcoming(self, unit: Unit) -> Unit | None:
        """Whose weights are expected after `unit`'s, if this cycle is following the last."""
        if not 0 <= self.position < len(self.known) - 1 or self.known[self.position].unit is not unit:
            return None
        following = self.known[self.position + 1]
        return following.unit if following.reads else None

    def writes_now(self) -> list[Chunk]:
        visit = self.known[self.position]
        return [chunk for chunk in visit.unit.chunks if visit.writes and chunk.spec.common.is_trainable]

    def finish_cycle(self) -> None:
        self.known = self.seen or self.known
        self.seen = []
        self.position = -1
        self.stay_uncast = self.read_uncast
        self.read_uncast = set()
        self.uses = [visit.tensors() for visit in self.known]
        self.recorded = dict(self.met)
