"""Brings whole weights to the first rank's host memory, one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from colo_plugin.checkpoint.extent import Extent, assemble
from colo_plugin.comm.group import Group
from colo_plugin.tensor.deferred import Deferred

Held = Mapping[str, tuple[Extent, torch.Tensor]]


class Gatherer:
    """The first rank reads deferred tensors in any order, as ordinary code would. The others serve it meanwhile."""

    def __init__(self, held: Held, world: Group) -> None:
        self.held = held
        self.world = world.on_host()
        self.holders: dict[str, dict[Extent, int]] = {}
        extents = {name: extent for name, (extent, _) in held.items()}
        for rank, theirs in zip(
            world.ranks, world.all_gather_object(extents, "the list of weights to gather"), strict=True
        ):
            for name, extent in theirs.items():
                self.holders.setdefault(name, {}).setdefault(extent, rank)
        self.names = sorted(self.holders)
        self.latest: dict[str, torch.Tensor] = {}  # one stacked tensor may be saved as many

    def deferred(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Deferred:
        def gather() -> torch.Tensor:
            if name not in self.latest:
                self.latest.clear()
                self._announce(self.names.index(name))
                self.latest[name] = assemble(shape, dtype, self._receive(name, dtype))
            return self.latest[name]

        return Deferred(shape, dtype, "cpu", gather)

    def _announce(self, number: int) -> int:
        return int(self.world.broadcast(torch.tensor([number], device="cpu")))

    def _receive(self, name: str, dtype: torch.dtype) -> Iterator[tuple[Extent, torch.Tensor]]:
        for extent, rank in self.holders[name].items():
            if rank == self.world.ranks[0]:
                yield extent, self.held[name][1].cpu()
            else:
                values = torch.empty(extent.stop - extent.start, dtype=dtype)
                self.world.exchange([], [(values, rank)], f"a part of {name}").wait()
                yield extent, values

    def serve(self) -> None:
        me, first = self.world.ranks[self.world.index], self.world.ranks[0]
        while (number := self._announce(0)) >= 0:
            name = self.names[number]
            if me in self.holders[name].values():
                self.world.exchange([(self.held[name][1].cpu(), first)], [], f"a part of {name}").wait()

    def dismiss(self) -> None:
        self.latest.clear()
        self._announce(-1)
