"""Short ways to say how a tensor lies over the tensor-parallel ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

__all__ = ["DistSpec", "replicate", "shard"]


@dataclass(frozen=True)
class DistSpec:
    dims: tuple[int, ...] = ()
    num_partitions: tuple[int, ...] = ()


def replicate() -> DistSpec:
    return DistSpec()


def shard(dims: Sequence[int], num_partitions: Sequence[int]) -> DistSpec:
    """Cut each of `dims` into its number of partitions. They multiply to the tp size."""
    if len(dims) != len(num_partitions) or len(set(dims)) != len(dims) or min(num_partitions, default=0) < 1:
        raise ValueError(f"shard needs distinct dims and a positive count for each, not {dims} and {num_partitions}.")
    return DistSpec(tuple(dims), tuple(num_partitions))
