"""Keeps the data-parallel ranks' gathers and reductions in one order, whatever each one's batch makes it do."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from colo_plugin.comm.group import Group
from colo_plugin.zero.chunk import Chunk

MOST_REDUCTIONS_IN_FLIGHT = 2


class Remaining(IntEnum):
    """How much a rank still has to do in this microbatch."""

    NOTHING = 0
    BACKWARD = 1
    THIS_PASS = 2


@dataclass(frozen=True)
class Request:
    """The collectives that one rank needs next, or that all have agreed on."""

    gather: Sequence[Chunk] = ()
    reduce: Sequence[Chunk] = ()
    remaining: Remaining = Remaining.THIS_PASS
    is_last_backward: bool = False


class Lockstep:
    """Before each collective, every rank all-reduces a mask of the chunks that it needs, and all act on the union.

    A rank that has finished its pass keeps serving the others. So a skipped layer, an unused expert, another eviction,
    an extra forward pass or a shorter generation cannot hang the job.
    """

    def __init__(self, group: Group, chunks: Sequence[Chunk]) -> None:
        self.group = group
        self.chunks = chunks

    def agree(self, mine: Request) -> Request:
        if self.group.size == 1:
            return mine
        mask = [chunk in wanted for wanted in (mine.gather, mine.reduce) for chunk in self.chunks]
        *union, remaining, is_last_backward = self.group.all_reduce_max(
            [*mask, mine.remaining, mine.is_last_backward], "the next ZeRO gather or reduction"
        )
        count = len(self.chunks)
        return Request(
            gather=[chunk for chunk, is_wanted in zip(self.chunks, union[:count], strict=True) if is_wanted],
            reduce=[chunk for chunk, is_wanted in zip(self.chunks, union[count:], strict=True) if is_wanted],
            remaining=Remaining(remaining),
            is_last_backward=bool(is_last_backward),
        )


class Reductions:
    """Gradient reductions in flight, oldest first. Starting one moves each of the others a step on."""

    def __init__(self) -> None:
        self.in_flight: deque[tuple[Chunk, Iterator[None]]] = deque()

    def __contains__(self, chunk: Chunk) -> bool:
        return any(other is chunk for other, _ in self.in_flight)

    def start(self, chunk: Chunk, steps: Iterator[None]) -> None:
        next(steps)
        self.in_flight = deque([entry for entry in self.in_flight if next(entry[1], entry) is None])
        self.in_flight.append((chunk, steps))
        self.finish(leaving=MOST_REDUCTIONS_IN_FLIGHT)

    def finish(self, leaving: int = 0) -> None:
        while len(self.in_flight) > leaving:
            _, steps = self.in_flight.popleft()
            deque(steps, maxlen=0)
