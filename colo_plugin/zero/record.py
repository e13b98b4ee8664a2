"""The order in which layers are used, learned from the last cycle."""

from __future__ import annotations

from dataclasses import dataclass, field

from colo_plugin.memory.stateful import StatefulTensor
from colo_plugin.zero.chunk import Chunk


@dataclass(eq=False)
class Unit:
    """The chunks that are fetched together."""

    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Visit:
    """One uninterrupted use of a unit: of its weights, its gradients, or both."""

    unit: Unit
    reads: bool = False
    writes: bool = False

    def tensors(self) -> list[StatefulTensor]:
        chunks = self.unit.chunks
        return [*(chunk.copy for chunk in chunks if self.reads), *(chunk.grad for chunk in chunks if self.writes)]


@dataclass
class Record:
    """A cycle is a training step, or one forward pass of evaluation."""

    known: list[Visit] = field(default_factory=list)  # from the last cycle; empty during warm-up
    seen: list[Visit] = field(default_factory=list)
    uses: list[list[StatefulTensor]] = field(default_factory=list)
    position: int = -1
    largest_batch: tuple[int, int] = (0, 0)  # tokens, and sequence length
    batch: tuple[int, int] = (0, 0)

    def growth(self, num_tokens: int, length: int) -> float:
        """Note a batch, and return how many times more memory it may take than any recorded one."""
        self.batch = (max(self.batch[0], num_tokens), max(self.batch[1], length))
        if not self.known:
            return 1.0
        tokens, longest = (now / max(was, 1) for now, was in zip(self.batch, self.largest_batch, strict=True))
        return max(tokens * longest, 1.0)  # attention may grow with the square of the length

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
        return [chunk for chunk in visit.unit.chunks if visit.writes and chunk.is_trainable]

    def finish_cycle(self) -> None:
        self.known, self.seen, self.position = self.seen or self.known, [], -1
        self.uses = [visit.tensors() for visit in self.known]
        self.largest_batch = self.batch
