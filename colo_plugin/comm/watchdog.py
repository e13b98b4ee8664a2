"""Ends every rank soon after one fails, on any machine, and shows the first cause."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from colo_plugin.comm import deadlock
from colo_plugin.comm.deadlock import DeadlockDetector, OutOfStep
from colo_plugin.comm.group import CommunicationError, world_rank, world_size

GRACE_SECONDS = 10.0
_MOST_SECONDS_TO_FOLLOW = 1800.0
_MESSAGE_BYTES = 2048


class Ring(NamedTuple):
    """Gloo groups of two ranks each, so that a rank keeps two sockets however large the world is."""

    with_previous: dist.ProcessGroup
    with_next: dist.ProcessGroup


class Watchdog:
    """The ranks form a ring of gloo connections. Each says one thing to the next: "done", or the cause of a failure.

    A launcher ends only its own machine's ranks, and NCCL does not notice a dead peer, but a closed socket does.
    """

    def __init__(self, ring: Ring | None, detector: DeadlockDetector | None = None) -> None:
        self.ring = ring
        self.detector = detector
        self.is_watching = False

    @contextmanager
    def watching(self, ends_with_first: bool = False) -> Iterator[None]:
        """With `ends_with_first`, the first rank to leave ends the watch on all, and so waits for none."""
        if self.ring is None or self.is_watching:
            yield
            return
        watch = _Watch(self.ring, ends_with_first)
        self.is_watching = True
        try:
            yield
            watch.say("")
            self._wait_for_previous(watch)
        except BaseException as error:
            if isinstance(error, CommunicationError | dist.DistError) or "/gloo/" in str(error):
                watch.heard.wait(2)  # the first cause may be on its way
            if watch.cause:
                error.add_note(f"The first cause: {watch.cause}")
            watch.say(watch.cause or f"rank {world_rank()} raised {type(error).__name__}: {error}")
            raise
        finally:
            self.is_watching = False
            watch.close()

    def _wait_for_previous(self, watch: _Watch) -> None:
        """A listener cannot be interrupted, and one that is left behind may abort Python at exit."""
        if self.detector is None:
            return
        deadline = time.monotonic() + _MOST_SECONDS_TO_FOLLOW
        with self.detector.during("the end of training or evaluation"):
            while not watch.heard.wait(deadlock.SAMPLE_SECONDS) and time.monotonic() < deadline:
                try:
                    self.detector.check()
                except OutOfStep as error:
                    raise CommunicationError(f"A call needs every rank, but {error}.") from None


class _Watch:
    def __init__(self, ring: Ring, ends_with_first: bool) -> None:
        self.ring = ring
        self.ends_with_first = ends_with_first
        self.cause = ""
        self.heard = threading.Event()
        self.left = threading.Event()
        self.first_word = threading.Lock()
        self.listener = threading.Thread(target=self._listen, daemon=True, name="colo-watchdog")
        self.listener.start()

    def say(self, text: str) -> None:
        if self.first_word.acquire(blocking=False):
            data = bytearray(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
            with suppress(RuntimeError):  # the next rank may be the one that died
                message = torch.frombuffer(data, dtype=torch.uint8)
                pair = self.ring.with_next
                pair.send([message], 1 - pair.rank(), 0).wait(timedelta(seconds=GRACE_SECONDS))

    def close(self) -> None:
        self.left.set()
        self.say("")
        self.listener.join(GRACE_SECONDS / 2)

    def _listen(self) -> None:
        previous, message = (world_rank() - 1) % world_size(), torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            pair = self.ring.with_previous
            pair.recv([message], 1 - pair.rank(), 0).wait()
            self.cause = bytes(message.tolist()).rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self.cause = f"rank {previous} died or stopped answering"
        self.heard.set()
        if self.ends_with_first and not self.cause:
            self.say("")  # it goes round the ring, back to the rank that left
        if self.cause:
            self.say(self.cause)
            if not self.left.wait(GRACE_SECONDS):
                print(f"[colo] Rank {world_rank()} stops. The first cause: {self.cause}", file=sys.stderr, flush=True)
                os._exit(1)
