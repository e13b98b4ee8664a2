"""Which parameters share a flat buffer, and where each lies in it. Pure arithmetic."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.params.spec import ParamSpec
from colo_plugin.zero.footprint import Footprint, working_bytes

ALIGNMENT = 16  # elements; matmul kernels want aligned rows


def _aligned(numel: int, multiple: int = ALIGNMENT) -> int:
    return -(-numel // multiple) * multiple


def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(max(shape[dim + 1 :].numel(), 1) for dim in range(len(shape)))


@dataclass(frozen=True)
class ChunkSpec:
    """The parameters of one unit that agree in everything but name, shape and split."""

    members: tuple[ParamSpec, ...]
    num_shards: int

    @property
    def common(self) -> ParamSpec:
        """Read only what the members agree in."""
        return self.members[0]

    def length(self, tp_indices: Iterable[int], ep_index: int = 0) -> int:
        """In elements, with padding: long enough for any of these tp ranks."""
        longest = max(
            sum(_aligned(spec.local_shape(index, ep_index).numel()) for spec in self.members) for index in tp_indices
        )
        return _aligned(max(longest, 1), ALIGNMENT * self.num_shards)

    def footprint(self, length: int) -> Footprint:
        """Of the whole, with the weights as they are gathered."""
        return self._as_stored(length)._replace(weights=length * self.common.dtypes.gathered.itemsize)

    def _as_stored(self, length: int) -> Footprint:
        return Footprint.of(length, self.common.dtypes.stored.itemsize, self.common.is_trainable)

    def at_rest(self, length: int) -> Footprint:
        return self._as_stored(length).at_rest(self.common.zero_stage, self.num_shards)

    def on_host(self, length: int) -> Footprint:
        """At rest there: only a shard of the gradient at any stage above 0, and the weights' cast beside them."""
        held, dtypes = self.at_rest(length), self.common.dtypes
        cast = held.weights // dtypes.stored.itemsize * dtypes.gathered.itemsize * (dtypes.gathered != dtypes.stored)
        return held._replace(weights=held.weights + cast, gradient=self._as_stored(length).gradient // self.num_shards)


def group_into_chunks(specs: Iterable[ParamSpec], dims: ParallelDims) -> list[ChunkSpec]:
    groups: defaultdict[Hashable, list[ParamSpec]] = defaultdict(list)
    for spec in specs:
        reduction = (spec.zero_stage, spec.shard_axes, spec.replicate_axes, spec.pp_stages)
        groups[spec.unit, spec.dtypes, spec.is_trainable, spec.is_paged, reduction].append(spec)
    return [ChunkSpec(tuple(members), dims.size(*members[0].shard_axes)) for members in groups.values()]


def slicings(specs: Iterable[ParamSpec], dims: ParallelDims, placement: str | None) -> dict[str, Hashable]:
    """By name. Two parameters with equal values, of any models, give each rank the same elements of their shards."""
    found: dict[str, Hashable] = {}
    for chunk in group_into_chunks(specs, dims):
        members = tuple((member.shape, member.split, member.experts) for member in chunk.members)
        found |= {member.name: (dims, placement, members, index) for index, member in enumerate(chunk.members)}
    return found


@dataclass(frozen=True)
class Overlap:
    """Elements `start` to `stop` of a flattened parameter, which lie at `within` in a stretch of its chunk."""

    start: int
    stop: int
    within: slice


class FlatLayout:
    """One rank's map of a chunk. Its weights, gradient and optimizer state all follow it."""

    def __init__(self, spec: ChunkSpec, length: int, tp_index: int, shard_index: int, ep_index: int = 0) -> None:
        self.length = length
        self.shapes = {member.name: member.local_shape(tp_index, ep_index) for member in spec.members}
        sizes = (_aligned(shape.numel()) for shape in self.shapes.values())
        self.offsets = dict(zip(self.shapes, itertools.accumulate(sizes, initial=0), strict=False))
        self._strides = {name: _contiguous_strides(shape) for name, shape in self.shapes.items()}
        self.shard_length = length // spec.num_shards
        self.shard_start = self.shard_length * shard_index

    def view(self, flat: torch.Tensor, name: str) -> torch.Tensor:
        """Of a whole chunk. It is one operation, since each layer takes some thirty such views."""
        return flat.as_strided(self.shapes[name], self._strides[name], flat.storage_offset() + self.offsets[name])

    def local_shard(self, flat: torch.Tensor) -> torch.Tensor:
        """Of a whole chunk, or of the shard itself."""
        return flat if len(flat) == self.shard_length else flat.narrow(0, self.shard_start, self.shard_length)

    def overlap(self, name: str, with_shard: bool) -> Overlap:
        """With this rank's shard, or else with the whole chunk."""
        offset = self.offsets[name] - (self.shard_start if with_shard else 0)
        start = max(-offset, 0)
        stop = min((self.shard_length if with_shard else self.length) - offset, self.shapes[name].numel())
        if start >= stop:
            return Overlap(0, 0, slice(0, 0))
        return Overlap(start, stop, slice(offset + start, offset + stop))


def fit_on_device(chunks: Sequence[tuple[ChunkSpec, int]], room: int) -> list[bool]:
    """Which paged chunks, of these lengths, are stored on the device. Room to compute in comes first."""
    zero_stage = max((spec.common.zero_stage for spec, _ in chunks), default=0)
    room -= working_bytes([spec.footprint(length) for spec, length in chunks], zero_stage)
    fits = []
    for spec, length in chunks:
        held = spec.at_rest(length)
        # Below stage 3, the stored weights take the place of the gathered ones.
        weights = held.weights - spec.footprint(length).weights * (zero_stage < 3)
        extra = held.optimizer + held.gradient * (zero_stage >= 2) + weights
        fits.append(extra <= room)
        room -= extra * fits[-1]
    return fits
