"""Asynchronous reductions of a gradient buffer on the device into its gradient shard."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from colo_plugin.zero.chunk import Chunk

MOST_IN_FLIGHT = 2


class Reductions:
    """The reductions in flight, oldest first. Starting one advances each of the others by one phase."""

    def __init__(self) -> None:
        self.in_flight: deque[tuple[Chunk, Iterator[None]]] = deque()

    def __contains__(self, chunk: Chunk) -> bool:
        return any(other is chunk for other, _ in self.in_flight)

    def start(self, chunk: Chunk, steps: Iterator[None]) -> None:
        next(steps)
        # The newest first, so that the host has its next gradient to add while this thread waits for the oldest.
        going = [entry for entry in reversed(self.in_flight) if next(entry[1], entry) is None]
        self.in_flight = deque(reversed(going))
        self.in_flight.append((chunk, steps))
        self.finish(leaving=MOST_IN_FLIGHT)

    def finish(self, leaving: int = 0) -> None:
        while len(self.in_flight) > leaving:
            _, steps = self.in_flight.popleft()
            deque(steps, maxlen=0)
