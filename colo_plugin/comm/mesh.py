"""The job's ranks as a grid, and the groups along its axes."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch

from colo_plugin.comm.connections import SMALLEST_SLOT, connections, world_group
from colo_plugin.comm.dims import AXES, BATCH, EXPERT_GRADIENT, GRADIENT, PEERS, REPLICA, ParallelDims
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.comm.world_calls import WorldCalls

LARGEST_SLOT = 2**21  # bytes; larger ones fall out of the cache
_NAMES = {
    frozenset(["tp"]): "tensor-parallel",
    frozenset(["pp"]): "pipeline",
    frozenset(["cp"]): "context-parallel",
    frozenset(["ep"]): "expert-parallel",
    frozenset(["cp", "tp"]): "tensor- and context-parallel",
    frozenset(BATCH): "data-parallel",
    frozenset(GRADIENT): "data-parallel",
    frozenset(REPLICA): "model-parallel",
    frozenset(PEERS): "context- and expert-parallel",
}


class ParallelMesh:
    """Gives the group along any axes of `ParallelDims`. A group is made when first asked for, by every rank.

    Groups of the same ranks share one channel, with each other and with other meshes.
    """

    def __init__(self, dims: ParallelDims, device: torch.device, timeout: timedelta) -> None:
        self.dims = dims
        self.device = device
        self.timeout = timeout
        self.coordinates = dims.coordinates(world_rank())
        self.slot_bytes = SMALLEST_SLOT
        self.world = world_group(device, timeout)
        self.groups: dict[frozenset[str], Group] = {frozenset(AXES): self.world}
        self.tied_groups: dict[tuple[int, ...], Group | None] = {}
        self.tp = self.group("tp")
        self.pp = self.group("pp")
        self.cp = self.group("cp")
        self.ep = self.group("ep")
        self.peers = self.group(*PEERS)
        self.weights = self.group("pp", "tp")  # together they hold one copy of all but the experts
        self.stage = self.group("cp", "tp")  # a replica's ranks on this pipeline stage
        self.batch = self.group(*BATCH)  # one rank of each replica
        self.replica = self.group(*REPLICA)
        self.world_calls = WorldCalls(dims, self.world, self.batch)
        self.watchdog = connections().watchdog
        connections().release_unused(self.world)

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one along `axes` only."""
        key = frozenset(axes)
        if key not in self.groups:
            group = self._open(_NAMES.get(key, " x ".join(axes)), self.dims.groups(*axes))
            assert group is not None
            self.groups[key] = group
        return self.groups[key]

    def across_stages(self, pp_stages: Sequence[int]) -> Group | None:
        """This rank and its counterparts on `pp_stages`, or `None` on other stages."""
        key = tuple(pp_stages)
        if key not in self.tied_groups:
            rows = [[ranks[pp_stage] for pp_stage in key] for ranks in self.dims.groups("pp")]
            group = self.tied_groups[key] = self._open("tied-weight", rows)
            if group:
                group.open_window(self.slot_bytes, self.timeout.total_seconds())
        return self.tied_groups[key]

    def widen_windows(self, num_elements: int) -> None:
        """On CPU ranks they carry model data, and each grows to about 3% of the fp32 weights. Every rank calls it.

        With GPUs they carry only decisions, and NCCL needs the shared memory.
        """
        if self.device.type != "cpu":
            return
        groups = [self.group(axis) for axis in ("tp", "cp", "ep", *GRADIENT, *EXPERT_GRADIENT)]
        size = max(2, *(group.size for group in groups))  # a tied weight's group has two ranks
        self.slot_bytes = max(self.slot_bytes, min(2 ** (num_elements // 32 // size).bit_length(), LARGEST_SLOT))
        for group in groups:
            group.open_window(self.slot_bytes, self.timeout.total_seconds())

    def _open(self, name: str, rows: Sequence[Sequence[int]]) -> Group | None:
        return connections().open(name, rows, self.device, self.timeout)
