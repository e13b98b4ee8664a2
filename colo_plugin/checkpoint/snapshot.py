"""The host memory that a checkpoint is written from while training goes on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from colo_plugin.checkpoint.direct_io import ALIGNMENT
from colo_plugin.tensor.deferred import realize


class Snapshot:
    """Owns the buffers, which are pinned on a GPU. Each save reuses the last one's, since fresh pages are slow."""

    def __init__(self) -> None:
        self._allocate: Callable[[int], torch.Tensor] | None = None
        self._spare: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        self._used: list[torch.Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() for buffer in self._used)

    def restart(self, allocate: Callable[[int], torch.Tensor]) -> None:
        """Only once the last save has been written. Buffers that it did not need are freed."""
        self._allocate = allocate
        self._spare.clear()
        while self._used:
            buffer = self._used.pop()
            self._spare[buffer.numel()].append(buffer)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        spare = self._spare[nbytes]
        self._used.append(spare.pop() if spare else self._fresh(nbytes))
        return self._used[-1].view(dtype).view(tuple(shape))

    def _fresh(self, nbytes: int) -> torch.Tensor:
        assert self._allocate is not None
        if nbytes % ALIGNMENT:
            return self._allocate(nbytes)
        block = self._allocate(nbytes + ALIGNMENT)  # so that the disk can read it directly
        start = -block.data_ptr() % ALIGNMENT
        return block[start : start + nbytes]

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A blocking copy on the compute stream: it follows the step's kernels, and ends before the next step's."""
        return self.empty(tensor.shape, tensor.dtype).copy_(realize(tensor).detach())
