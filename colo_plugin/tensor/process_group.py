"""The dp x tp shorthand for a mesh and its placements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from colo_plugin.comm.group import world_rank, world_size
from colo_plugin.tensor.distspec import DistSpec
from colo_plugin.tensor.layout import Placement, ProcessMesh, Replicate, Shard


class ProcessGroup:
    """A dp x tp mesh over `ranks`, tp innermost. All groups share the world's communicator."""

    def __init__(
        self,
        rank: int | None = None,
        ranks: Sequence[int] | None = None,
        tp_degree: int | None = None,
        dp_degree: int | None = None,
    ) -> None:
        self.rank = world_rank() if rank is None else rank
        ranks = list(range(world_size()) if ranks is None else ranks)
        tp = tp_degree if tp_degree is not None else len(ranks) // dp_degree if dp_degree else 1
        dp = dp_degree if dp_degree is not None else len(ranks) // max(tp, 1)
        if tp < 1 or tp * dp != len(ranks):
            raise ValueError(f"tp_degree={tp} x dp_degree={dp} must equal the number of ranks, {len(ranks)}.")
        self.mesh = ProcessMesh(torch.tensor(ranks).view(dp, tp).tolist(), ["dp", "tp"])

    def dp_world_size(self) -> int:
        return self.mesh.shape[0]

    def tp_world_size(self) -> int:
        return self.mesh.shape[1]

    def dp_local_rank(self) -> int:
        return self._coordinate()[0]

    def tp_local_rank(self) -> int:
        return self._coordinate()[1]

    def tp_ranks(self) -> tuple[int, ...]:
        start = self.dp_local_rank() * self.tp_world_size()
        return self.mesh.ranks[start : start + self.tp_world_size()]

    def _coordinate(self) -> tuple[int, ...]:
        if self.rank not in self.mesh.coordinates:
            raise ValueError(f"Rank {self.rank} is not in {self}.")
        return self.mesh.coordinates[self.rank]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessGroup) and (self.rank, self.mesh) == (other.rank, other.mesh)

    def __hash__(self) -> int:
        return hash(self.mesh)

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={list(self.mesh.ranks)}, tp_degree={self.tp_world_size()})"


@dataclass(frozen=True)
class ColoTensorSpec:
    """A group with a layout."""

    pg: ProcessGroup
    dist_attr: DistSpec = field(default_factory=DistSpec)


def spell_out(dist_attr: DistSpec, tp_ranks: Sequence[int]) -> tuple[ProcessMesh, tuple[Placement, ...]]:
    """The mesh and placements that `dist_attr` stands for."""
    if not dist_attr.dims:
        return ProcessMesh(tp_ranks, ["tp"]), (Replicate(),)
    if math.prod(dist_attr.num_partitions) != len(tp_ranks):
        raise ValueError(f"The partitions {dist_attr.num_partitions} must multiply to the tp size, {len(tp_ranks)}.")
    grid = torch.tensor(tp_ranks).view(dist_attr.num_partitions)
    names = ["tp"] if grid.dim() == 1 else [f"tp{axis}" for axis in range(grid.dim())]
    return ProcessMesh(grid.tolist(), names), tuple(map(Shard, dist_attr.dims))
