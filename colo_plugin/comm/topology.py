"""The job's ranks as a pp x dp x tp grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from colo_plugin.comm.group import Group, world_rank, world_size

SMALLEST_SLOT, LARGEST_SLOT = 2**13, 2**21  # bytes; larger ones fall out of the cache


@contextmanager
def _unbound() -> Iterator[None]:
    """In a world set up with `device_id`, outsiders wait in an NCCL split that a gloo group's members never make."""
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


class Topology:
    """tp is innermost, so it stays inside a machine; pp is outermost, since it sends the least."""

    def __init__(self, tp: int, pp: int, device: torch.device, timeout: timedelta) -> None:
        self.device, self.timeout = device, timeout
        self.groups: list[Group] = []
        self.slot_bytes = SMALLEST_SLOT
        self.grid = grid = torch.arange(world_size()).view(pp, -1, tp)
        self.world = self._make("world", grid.view(1, -1))
        self.tp = self._make("tensor-parallel", grid.flatten(0, 1))
        self.dp = self._make("data-parallel", grid.transpose(1, 2).flatten(0, 1))
        self.pp = self._make("pipeline", grid.flatten(1).T)
        self.replica = self._make("model-parallel", grid.transpose(0, 1).flatten(1))
        # A channel of its own, where a rank that comes alone cannot be mistaken for the others' next collective.
        self.arrivals = dist.new_group(timeout=timeout, backend="gloo") if world_size() > 1 else None
        self._tied: dict[tuple[int, ...], Group | None] = {}

    def across_stages(self, stages: Sequence[int]) -> Group | None:
        """This rank and its counterparts on `stages`, or `None` on other stages. Every rank must ask."""
        key = tuple(stages)
        if key not in self._tied:
            self._tied[key] = self._join("tied-weight", self.grid[list(key)].flatten(1).T)
        return self._tied[key]

    def widen_windows(self, num_elements: int) -> None:
        """On CPU ranks they carry model data, and each grows to about 3% of the fp32 weights. Every rank calls it.

        With GPUs they carry only decisions, and NCCL needs the shared memory.
        """
        size = max(self.tp.size, self.dp.size, 2)  # a tied weight's group has two ranks
        slot_bytes = min(2 ** (num_elements // 32 // size).bit_length(), LARGEST_SLOT)
        if self.device.type == "cpu" and slot_bytes > self.slot_bytes:
            self.slot_bytes = slot_bytes
            self._open_window(self.tp)
            self._open_window(self.dp)

    def _open_window(self, group: Group) -> None:
        if group.size > 1:
            group.open_window(self.slot_bytes, self.timeout.total_seconds())

    def _make(self, name: str, rows: torch.Tensor) -> Group:
        group = self._join(name, rows)
        assert group is not None
        return group

    def _join(self, name: str, rows: torch.Tensor) -> Group | None:
        mine = None
        for ranks in rows.tolist():
            handle = host = None
            if len(ranks) > 1:
                with _unbound():
                    handle = dist.new_group(ranks, self.timeout)
                    host = dist.new_group(ranks, self.timeout, backend="gloo")
            if world_rank() in ranks:
                mine = Group(name, ranks, handle, host)
        if mine:
            # NCCL builds a communicator at its first use, which must involve all of its ranks.
            mine.broadcast(torch.zeros(1, device=self.device))
            self.groups.append(mine)
            self._open_window(mine)
        return mine
