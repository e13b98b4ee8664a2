"""Pinned host memory for tensors whose sizes change from step to step."""

from __future__ import annotations

import bisect
import weakref
from collections import deque
from typing import NamedTuple

import torch

from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.memory.device import Device
from colo_plugin.memory.host import require_free_host_memory

ALIGNMENT = 64  # bytes


class _Extent(NamedTuple):
    slab: int
    start: int
    stop: int


class Lease:
    """Room for one flat tensor, as consecutive pieces. It returns to the pool when this object dies."""

    def __init__(self, pieces: list[torch.Tensor]) -> None:
        self.pieces = pieces

    def pair_with(self, flat: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each piece, and the part of `flat` that it stands for."""
        return list(zip(self.pieces, flat.split([len(piece) for piece in self.pieces]), strict=False))


class HostPool:
    """A tensor may span several slabs, so the pool pins only the most that was ever in use at once.

    Unpinning waits for the device, so slabs stay until `trim`.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._slabs: dict[int, torch.Tensor] = {}
        self._free: list[_Extent] = []  # in order, and no two touch
        self._returned: deque[list[_Extent]] = deque()  # a lease may die at any moment, on any thread
        self._in_use = 0
        self.peak = 0  # of the bytes in use

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._slabs.values()))

    def lease(self, numel: int, dtype: torch.dtype) -> Lease:
        self._take_back()
        nbytes = -(-numel * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        if (missing := self._in_use + nbytes - self.nbytes) > 0:
            self._grow(missing)
        extents = self._take(nbytes)
        pieces = []
        for slab, start, stop in extents:
            pieces.append(self._slabs[slab][start:stop].view(dtype)[:numel])
            numel -= len(pieces[-1])
        lease = Lease(pieces)
        weakref.finalize(lease, self._returned.append, extents).atexit = False
        return lease

    def trim(self, nbytes: int) -> None:
        """Give back idle slabs, as long as `nbytes` remain."""
        self._take_back()
        for extent in self._free[::-1]:
            size = len(self._slabs[extent.slab])
            if extent.stop - extent.start == size and self.nbytes - size >= nbytes:
                self._free.remove(extent)
                del self._slabs[extent.slab]

    def _grow(self, nbytes: int) -> None:
        require_free_host_memory(nbytes, self.nbytes, ranks_per_machine())
        number = max(self._slabs, default=0) + 1
        self._slabs[number] = self.device.pinned_bytes(nbytes)
        self._free.append(_Extent(number, 0, nbytes))

    def _take(self, nbytes: int) -> list[_Extent]:
        self._in_use += nbytes
        self.peak = max(self.peak, self._in_use)
        taken = []
        while nbytes:
            slab, start, stop = self._free.pop(0)
            end = min(stop, start + nbytes)
            if end < stop:
                self._free.insert(0, _Extent(slab, end, stop))
            taken.append(_Extent(slab, start, end))
            nbytes -= end - start
        return taken

    def _take_back(self) -> None:
        while self._returned:
            for extent in self._returned.popleft():
                self._in_use -= extent.stop - extent.start
                self._merge(extent)

    def _merge(self, extent: _Extent) -> None:
        slab, start, stop = extent
        free = self._free
        index = bisect.bisect(free, extent)
        if index < len(free) and (free[index].slab, free[index].start) == (slab, stop):
            stop = free.pop(index).stop
        if index and (free[index - 1].slab, free[index - 1].stop) == (slab, start):
            index -= 1
            start = free.pop(index).start
        free.insert(index, _Extent(slab, start, stop))
