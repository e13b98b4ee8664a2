"""Which rank steps each whole parameter, when, and from whose pieces. Pure arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.params.spec import ParamSpec


class Ownership(NamedTuple):
    """For one copy of a parameter. Replicas that ZeRO does not shard over each have an owner of their own."""

    ranks: tuple[int, ...]  # together they update the whole
    owner: int
    round: int


class Owners:
    """Gives each parameter to the rank with the fewest elements so far. Add the largest first."""

    def __init__(self, dims: ParallelDims, round_size: int) -> None:
        self.dims = dims
        self.round_size = round_size  # the elements that an owner has whole at once, unless one parameter has more
        self.loads: Counter[int] = Counter()
        self._rounds: Counter[int] = Counter()
        self._in_round: Counter[int] = Counter()
        self._copies: dict[tuple[object, ...], list[tuple[int, ...]]] = {}

    def add(self, spec: ParamSpec) -> list[Ownership]:
        size = spec.shape.numel()
        found = []
        for ranks in self._copies_of(spec):
            owner = min(ranks, key=self.loads.__getitem__)
            if self._in_round[owner] and self._in_round[owner] + size > self.round_size:
                self._rounds[owner] += 1
                self._in_round[owner] = 0
            self.loads[owner] += size
            self._in_round[owner] += size
            found.append(Ownership(ranks, owner, self._rounds[owner]))
        return found

    def _copies_of(self, spec: ParamSpec) -> list[tuple[int, ...]]:
        axes = ("pp", "tp", *spec.shard_axes, *(["ep"] if spec.experts else []))
        key = (axes, spec.pp_stages)
        if key not in self._copies:
            self._copies[key] = [
                tuple(rank for rank in ranks if self.dims.coordinates(rank)["pp"] in spec.pp_stages)
                for ranks in self.dims.groups(*axes)
            ]
        return self._copies[key]


def sources(held: Mapping[int, Extent], owner: int) -> dict[int, Extent]:
    """What each rank sends, so that the owner gets each element of each block once."""
    found = {}
    reached: Counter[object] = Counter()
    for rank in sorted(held, key=lambda rank: (held[rank].start, -held[rank].stop, rank != owner, rank)):
        block, start, stop = held[rank]
        if stop > reached[block]:
            found[rank] = Extent(block, max(start, reached[block]), stop)
            reached[block] = stop
    return found
