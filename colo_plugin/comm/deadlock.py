"""Tells a rank that will never come from one that is slow.

A rank that stands still says so in torch's store, from a thread. A rank that has waited for a while reads what the
others say. As long as one of them is at its own work, such as loading data or saving, everyone waits for it.
"""

from __future__ import annotations

import atexit
import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

SAMPLE_SECONDS = 1.0
SAMPLES_TO_REPORT = 2  # a rank that stands still for fewer says nothing
SAMPLES_TO_GIVE_UP = 8
_SCRIPTS_GROUP = "script"


class OutOfStep(RuntimeError):
    """The ranks are alive, but in different calls."""


class Standstill(NamedTuple):
    """What a rank says while it starts and ends no communication."""

    place: list[int]  # changes when it moves on
    waits_for: str  # empty if it is at its own work, or moving data
    num_samples: int  # counted only while it waits
    num_started: dict[str, int]  # collectives, by group


def is_deadlock(before: Sequence[Standstill], now: Sequence[Standstill]) -> bool:
    """Whether every rank has been waiting for another all the time between two readings.

    NCCL returns at once and blocks later in any other line, so a rank also waits if it has started a collective that a
    peer has not.
    """
    fewest: dict[str, int] = {}
    for rank in now:
        for group, count in rank.num_started.items():
            fewest[group] = min(fewest.get(group, count), count)
    return all(
        old.place == new.place
        and (
            new.num_samples - old.num_samples >= SAMPLES_TO_GIVE_UP
            if new.waits_for
            else any(count > fewest[group] for group, count in new.num_started.items())
        )
        for old, new in zip(before, now, strict=True)
    )


def _describe(ranks: Sequence[Standstill]) -> str:
    by_wait: dict[str, list[int]] = {}
    for rank, standstill in enumerate(ranks):
        by_wait.setdefault(standstill.waits_for or "a collective that a peer has not started", []).append(rank)
    return "; ".join(f"ranks {members[:8]} wait in {wait}" for wait, members in by_wait.items())


class DeadlockDetector:
    """One for each world. It starts without the other ranks, and a job that keeps moving sends nothing."""

    def __init__(self, count_started: Callable[[], Mapping[str, int]]) -> None:
        self.count_started = count_started
        self.world = dist.group.WORLD
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        # Its own connection, since the script's may be blocked.
        self.store = dist.PrefixStore("colo-standstill", _get_default_store().clone())
        self.num_operations = 0
        self.operation = ""  # the plugin's, in progress
        self.is_idle = False  # that operation only waits for a peer to arrive
        self._first_reading: list[Standstill] = []
        self._last_busy_rank = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True, name="colo-deadlock")
        self._thread.start()
        atexit.register(self._close)

    @contextmanager
    def during(self, operation: str) -> Iterator[None]:
        outer, self.operation = self.operation, operation
        self.num_operations += 1
        try:
            yield
        finally:
            self.operation = outer
            self.is_idle = False

    def check(self) -> None:
        """Call it every `SAMPLE_SECONDS` while waiting for a peer to arrive. Raises if none ever will."""
        self.is_idle = True
        try:
            reading = self._read()
        except dist.DistError:  # the store ends with rank 0, which may have finished its part
            return
        if [rank.place for rank in reading] != [rank.place for rank in self._first_reading]:
            self._first_reading = reading
        elif reading and is_deadlock(self._first_reading, reading):
            raise OutOfStep(f"they wait for each other: {_describe(reading)}")

    def _read(self) -> list[Standstill]:
        """Empty if any rank is moving. A large job asks the same slow rank again, and no other."""
        ranks = {}
        for offset in range(self.size):
            rank = (self._last_busy_rank + offset) % self.size
            said = json.loads(self.store.get(str(rank))) if self.store.check([str(rank)]) else None
            if said is None:
                self._last_busy_rank = rank
                return []
            ranks[rank] = Standstill(*said)
        return [ranks[rank] for rank in range(self.size)]

    def _sample(self) -> Standstill:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        num_started = dict(self.count_started())
        num_by_script = 0
        with suppress(RuntimeError):  # not every backend counts
            num_by_script = self.world._get_sequence_number_for_group()  # type: ignore[union-attr]
        if dist.get_backend() != "gloo":  # which counts sends too, and blocks where it is seen
            num_started[_SCRIPTS_GROUP] = num_by_script
        waits_for = self.operation if self.is_idle else ""
        line = 0
        if not self.operation and frame and frame.f_globals is vars(dist.distributed_c10d):
            waits_for, line = f"torch.distributed.{frame.f_code.co_name}", frame.f_lasti
        return Standstill([self.num_operations, num_by_script, line, bool(waits_for)], waits_for, 0, num_started)

    def _report(self) -> None:
        last, said, num_samples = None, "", 0
        with suppress(RuntimeError, ValueError):  # the store or the world has ended
            while not self._stop.wait(SAMPLE_SECONDS) and dist.group.WORLD is self.world:
                sample = self._sample()
                num_samples = num_samples + 1 if sample == last else 0
                last = sample
                standstill = sample._replace(num_samples=num_samples if sample.waits_for else 0)
                text = json.dumps(standstill) if num_samples >= SAMPLES_TO_REPORT else "null"
                if text != (said or "null"):
                    self.store.set(str(self.rank), said := text)

    def _close(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        self._stop.set()
        self._thread.join(SAMPLE_SECONDS)
