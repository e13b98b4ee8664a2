"""This process's process groups. They cost sockets, threads and NCCL buffers, so all Trainers share them."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from colo_plugin.comm.deadlock import DeadlockDetector
from colo_plugin.comm.group import Channel, Group, world_rank, world_size
from colo_plugin.comm.interface import on_nccl_interface
from colo_plugin.comm.watchdog import Ring, Watchdog

BACKGROUND = "colo-background"  # the description of the process group that async_save's threads use
SMALLEST_SLOT = 2**13  # bytes
_SECONDS_AT_EXIT = 0.25
Rows = tuple[tuple[int, ...], ...]  # disjoint sets of ranks, one group each


def ranks_per_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


@contextmanager
def _making_groups() -> Iterator[None]:
    # In a world set up with `device_id`, outsiders wait in an NCCL split that a gloo group's members never make.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        with on_nccl_interface(spans_machines=ranks_per_machine() < world_size()):
            yield
    finally:
        world.bound_device_id = device


def _make_ring() -> Ring | None:
    size, me = world_size(), world_rank()
    if size == 1:
        return None
    pairs = {}
    with _making_groups():
        # Every other pair first, so that they connect side by side and not in a chain.
        for rank in [*range(0, size, 2), *range(1, size, 2)]:
            pairs[rank] = dist.new_group([rank, (rank + 1) % size], timedelta(days=365), backend="gloo")
    return Ring(pairs[(me - 1) % size], pairs[me])


@dataclass
class _Entry:
    channel: Channel = field(default_factory=Channel)
    users: weakref.WeakSet[Group] = field(default_factory=weakref.WeakSet)


class Connections:
    """The channels of one world. Opening and releasing are collective, so every rank has the same entries."""

    def __init__(self) -> None:
        self.entries: dict[tuple[Rows, torch.device, timedelta], _Entry] = {}
        self.background: dict[timedelta, Group] = {}
        ring = _make_ring()
        self.detector = DeadlockDetector(self._count_started) if world_size() > 1 else None
        self.watchdog = Watchdog(ring, self.detector)
        if world_size() > 1:
            # A gloo thread takes the GIL to free the last collective's tensors, which aborts Python once it is
            # shutting down. Destroying the groups would join the threads, but could hang after a failure.
            atexit.register(time.sleep, _SECONDS_AT_EXIT)

    def _count_started(self) -> dict[str, int]:
        channels = [entry.channel for entry in list(self.entries.values())]
        return {channel.name: channel.num_started for channel in channels if channel.name}

    def open(self, name: str, rows: Sequence[Sequence[int]], device: torch.device, timeout: timedelta) -> Group | None:
        """The group of this rank's row, or `None` if it is in none."""
        mine = next((ranks for ranks in rows if world_rank() in ranks), None)
        if len(rows[0]) == 1:
            return Group(name, mine) if mine else None
        key = (tuple(map(tuple, rows)), device, timeout)
        is_new = key not in self.entries
        if is_new:
            assert self.detector is not None
            with self.detector.during("connecting"):  # which may take long, and is no deadlock
                self.entries[key] = _Entry(_connect(rows, timeout, self.detector))
        if mine is None:
            return None
        group = Group(name, mine, self.entries[key].channel)
        self.entries[key].users.add(group)
        if is_new:
            # NCCL builds a communicator at its first use, which must involve all of its ranks.
            group.broadcast(torch.zeros(1, device=device))
            group.open_window(SMALLEST_SLOT, timeout.total_seconds())
        return group

    def release_unused(self, world: Group) -> None:
        """Not left to the garbage collector, which runs at another moment on each rank."""
        in_use = world.all_reduce_max([bool(entry.users) for entry in self.entries.values()], "the groups in use")
        for key, is_in_use in zip(list(self.entries), in_use, strict=True):
            if not is_in_use:
                channel = self.entries.pop(key).channel
                for handle in filter(None, (channel.device, channel.host)):
                    dist.destroy_process_group(handle)


def _connect(rows: Sequence[Sequence[int]], timeout: timedelta, detector: DeadlockDetector) -> Channel:
    mine = Channel()
    with _making_groups():
        for ranks in rows:
            device, host = dist.new_group(ranks, timeout), dist.new_group(ranks, timeout, backend="gloo")
            if world_rank() in ranks:
                mine = Channel(device, host, name=host.group_name, detector=detector)
    return mine


@lru_cache(maxsize=1)
def _connections_of(world: object) -> Connections:
    return Connections()


def connections() -> Connections:
    """A script may destroy its world and set up another, which then starts afresh."""
    return _connections_of(dist.group.WORLD)


def background_group(timeout: timedelta) -> Group:
    """All ranks, over gloo connections that the training thread never uses. Every rank's training thread calls it."""
    if world_size() == 1:
        return Group.alone()
    known = connections()
    if timeout not in known.background:
        assert known.detector is not None
        with known.detector.during("connecting"), _making_groups():
            host = dist.new_group(timeout=timeout, backend="gloo", group_desc=BACKGROUND)
        known.background[timeout] = Group("background", range(world_size()), Channel(host, host))
    return known.background[timeout]


def world_group(device: torch.device, timeout: timedelta) -> Group:
    """Every rank calls it."""
    group = connections().open("world", [range(world_size())], device, timeout)
    assert group is not None
    return group
