"""Tells a rank that will never come from one that is slow.

A rank that stands still says so in torch's store, from a thread. A rank that has waited for a while reads what the
others say. As long as one of them is at its own work, such as loading data or saving, everyone waits for it.
"""

from __future__ import annotations

import atexit
import json
import os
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


def _is_ahead(theirs: Mapping[str, int], mine: Mapping[str, int]) -> bool:
    return any(count > mine.get(group, count) for group, count in theirs.items())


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
            else _is_ahead(new.num_started, fewest)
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
        self.store = dist.PrefixStore("colo-standstill", _get_default_store().clone())  # type: ignore[attr-defined]
        self.num_operations = 0
        self.operation = ""  # the plugin's, in progress
        self.is_idle = False  # that operation only waits for a peer to arrive
        self._first_reading: list[Standstill] = []
        self._last_busy_rank = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True, name="colo-deadlock")
        self._thread.start()
        atexit.register(self._close)

    def begin(self, operation: str) -> str:
        """Returns the operation around it, for `end`."""
        outer, self.operation = self.operation, operation
        self.num_operations += 1
        return outer

    def end(self, outer: str) -> None:
        self.operation = outer
        self.is_idle = False

    @contextmanager
    def during(self, operation: str) -> Iterator[None]:
        outer = self.begin(operation)
        try:
            yield
        finally:
            self.end(outer)

    def check(self) -> None:
        """Call it every `SAMPLE_SECONDS` while waiting for a peer to arrive. Raises if none ever will."""
        self.is_idle = True
        with suppress(dist.DistError):  # the store ends with rank 0, which may have finished its part
            if ranks := self._deadlocked():
                raise OutOfStep(f"they wait for each other: {_describe(ranks)}")

    def _deadlocked(self) -> list[Standstill]:
        reading = self._read()
        if [rank.place for rank in reading] != [rank.place for rank in self._first_reading]:
            self._first_reading = reading
            return []
        return reading if is_deadlock(self._first_reading, reading) else []

    def _read(self) -> list[Standstill]:
        """Empty if any rank is at its own work. The next reading asks that rank first, so a large job asks no other."""
        ranks, mine = {}, self._count_all_started()
        for offset in range(self.size):
            rank = (self._last_busy_rank + offset) % self.size
            said = json.loads(self.store.get(str(rank))) if self.store.check([str(rank)]) else None
            theirs = Standstill(*said) if said else None
            if theirs is None or not (theirs.waits_for or _is_ahead(theirs.num_started, mine)):
                self._last_busy_rank = rank
                return []
            ranks[rank] = theirs
        return [ranks[rank] for rank in range(self.size)]

    def _count_by_script(self) -> int:
        try:
            return self.world._get_sequence_number_for_group()  # type: ignore[union-attr]
        except RuntimeError:  # not every backend counts
            return 0

    def _count_all_started(self) -> dict[str, int]:
        if dist.get_backend() == "gloo":  # which counts sends too, and blocks where it is seen
            return dict(self.count_started())
        return {**self.count_started(), _SCRIPTS_GROUP: self._count_by_script()}

    def _sample(self) -> Standstill:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        waits_for = self.operation if self.is_idle else ""
        line = 0
        if not self.operation and frame and frame.f_globals is vars(dist.distributed_c10d):
            waits_for, line = f"torch.distributed.{frame.f_code.co_name}", frame.f_lasti
        place = [self.num_operations, self._count_by_script(), line, bool(waits_for)]
        return Standstill(place, waits_for, 0, self._count_all_started())

    def _exit_if_a_peer_ran_alone(self) -> None:
        """This rank is in the script's collective and that peer in one of the plugin's, so neither can raise."""
        ranks, mine = self._deadlocked(), self.count_started()
        if any(not rank.waits_for and _is_ahead(rank.num_started, mine) for rank in ranks):
            message = f"[colo] Rank {self.rank} stops. A call needs every rank, but {_describe(ranks)}."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)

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
                if sample.waits_for and not self.operation and num_samples >= SAMPLES_TO_REPORT:
                    self._exit_if_a_peer_ran_alone()

    def _close(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        self._stop.set()
        self._thread.join(SAMPLE_SECONDS)
