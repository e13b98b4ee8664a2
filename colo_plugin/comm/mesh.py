"""The job's ranks as a grid, and the groups along its axes."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.distributed.device_mesh import DeviceMesh

from colo_plugin.comm.connections import SMALLEST_SLOT, connections, world_group
from colo_plugin.comm.dims import AXES, BATCH, GRADIENT, REPLICA, ParallelDims
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.comm.world_calls import WorldCalls

LARGEST_SLOT = 2**21  # bytes; larger ones fall out of the cache
_NAMES = {("tp",): "tensor-parallel", ("pp",): "pipeline", BATCH: "data-parallel", REPLICA: "model-parallel"}


class ParallelMesh:
    """Gives the group along any axes of a `DeviceMesh`. A group is made when first asked for, by every rank.

    Groups of the same ranks share one channel, with each other and with other meshes.
    """

    def __init__(self, dims: ParallelDims, device: torch.device, timeout: timedelta) -> None:
        self.dims = dims
        self.device = device
        self.timeout = timeout
        grid = torch.arange(dims.size(*AXES), device="cpu").view([dims.size(axis) for axis in AXES])
        # Its own process groups could not take the Trainer's timeout, and would have no host channel.
        self.device_mesh = DeviceMesh(device.type, grid, mesh_dim_names=AXES, _init_backend=False, _rank=world_rank())
        self.coordinates = dict(zip(AXES, self.device_mesh.get_coordinate() or (), strict=True))
        self.slot_bytes = SMALLEST_SLOT
        self.world = world_group(device, timeout)
        self.groups: dict[tuple[str, ...], Group] = {AXES: self.world}
        self.tied_groups: dict[tuple[int, ...], Group | None] = {}
        self.tp = self.group("tp")
        self.pp = self.group("pp")
        self.batch = self.group(*BATCH)  # one rank of each replica
        self.replica = self.group(*REPLICA)
        self.world_calls = WorldCalls(dims, self.world, self.batch)
        self.watchdog = connections().watchdog
        connections().release_unused(self.world)

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one along `axes` only."""
        axes = tuple(sorted(axes, key=AXES.index))
        if axes not in self.groups:
            group = self._open(_NAMES.get(axes, " x ".join(axes)), self._rows(axes))
            assert group is not None
            self.groups[axes] = group
        return self.groups[axes]

    def across_stages(self, pp_stages: Sequence[int]) -> Group | None:
        """This rank and its counterparts on `pp_stages`, or `None` on other stages."""
        key = tuple(pp_stages)
        if key not in self.tied_groups:
            group = self.tied_groups[key] = self._open("tied-weight", self._rows(("pp",))[:, list(key)])
            if group:
                group.open_window(self.slot_bytes, self.timeout.total_seconds())
        return self.tied_groups[key]

    def widen_windows(self, num_elements: int) -> None:
        """On CPU ranks they carry model data, and each grows to about 3% of the fp32 weights. Every rank calls it.

        With GPUs they carry only decisions, and NCCL needs the shared memory.
        """
        if self.device.type != "cpu":
            return
        groups = [self.group(axis) for axis in ("tp", *GRADIENT)]
        size = max(2, *(group.size for group in groups))  # a tied weight's group has two ranks
        self.slot_bytes = max(self.slot_bytes, min(2 ** (num_elements // 32 // size).bit_length(), LARGEST_SLOT))
        for group in groups:
            group.open_window(self.slot_bytes, self.timeout.total_seconds())

    def _rows(self, axes: Sequence[str]) -> torch.Tensor:
        order = sorted(range(len(AXES)), key=lambda position: AXES[position] in axes)
        return self.device_mesh.mesh.permute(order).reshape(-1, self.dims.size(*axes))

    def _open(self, name: str, rows: torch.Tensor) -> Group | None:
        return connections().open(name, rows.tolist(), self.device, self.timeout)
