"""Keeps the data-parallel ranks' gathers and reductions in one order, whatever each one's batch makes it do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

from colo_plugin.comm.group import Group
from colo_plugin.zero.chunk import Chunk

MOST_FLUSHES_IN_FLIGHT = 2


class Work(IntEnum):
    """How much a rank still has to do in this microbatch."""

    BACKWARD_DONE = 0
    FORWARD_DONE = 1
    BUSY = 2


class Lockstep:
    """Before each collective the ranks pool their wishes on the host, and all of them carry out all the wishes.

    A rank that has finished its pass keeps serving the others. So a skipped layer, an unused expert, another eviction,
    an extra forward pass or a shorter generation cannot hang the job.
    """

    def __init__(self, dp: Group) -> None:
        self.dp = dp
        self.chunks: list[Chunk] = []
        self.flushes: deque[tuple[Chunk, Iterator[None]]] = deque()
        self.make_room: Callable[[int], None] = lambda nbytes: None

    def request(self, fetch: Sequence[Chunk] = (), flush: Sequence[Chunk] = (), work: Work = Work.BUSY) -> bool:
        """Start these, and whatever the others ask for. Returns whether any rank has more to do than this one."""
        *flags, most_work = self.dp.largest(
            [*(chunk in fetch for chunk in self.chunks), *(chunk in flush for chunk in self.chunks), work],
            "the next ZeRO gather or reduction",
        )
        for chunk, is_wanted in zip(self.chunks, flags[len(self.chunks) :], strict=True):
            if is_wanted:
                self._start_flush(chunk)
        for chunk, is_wanted in zip(self.chunks, flags, strict=False):
            if is_wanted:
                is_a_favour = chunk not in fetch and chunk.copy.payload is None
                if chunk.copy.payload is None:  # the others' wishes may have taken the room made for this rank's
                    self.make_room(chunk.nbytes)
                chunk.start_fetch()
                if is_a_favour:
                    chunk.drop_copy()
        return most_work > work

    def serve_the_others(self, work: Work) -> None:
        while self.request(work=work):
            pass

    def _start_flush(self, chunk: Chunk) -> None:
        if any(other is chunk for other, _ in self.flushes):
            self.finish_flushes()
        if demand := chunk.bytes_to_flush:
            self.make_room(demand)
        flush = chunk.flush()
        next(flush)
        earlier = list(self.flushes)
        self.flushes = deque([entry for entry in earlier if next(entry[1], entry) is None])
        self.flushes.append((chunk, flush))
        self.finish_flushes(MOST_FLUSHES_IN_FLIGHT)

    def finish_flushes(self, leaving: int = 0) -> None:
        while len(self.flushes) > leaving:
            deque(self.flushes.popleft()[1], maxlen=0)
