"""A CUDA device: pinned host buffers, a copy stream each way, and the allocator's statistics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from colo_plugin.memory.device import Device, Kind, OutOfDeviceMemory, Place, Wait

# The CUDA context, NCCL's buffers and fragmentation take the rest.
USABLE_SHARE = 0.9
_LIMITED: set[int] = set()  # the GPUs whose allocator an earlier job of this process has limited


class CudaDevice(Device):
    """A GPU, with a stream for each direction of copy and pinned host buffers."""

    name = "cuda"
    is_separate = True

    def __init__(self, torch_device: torch.device, capacity: int | None = None) -> None:
        index = torch.cuda.current_device() if torch_device.index is None else torch_device.index
        total = torch.cuda.get_device_properties(index).total_memory
        if capacity or index in _LIMITED:
            torch.cuda.set_per_process_memory_fraction(min((capacity or total) / total, 1.0), index)
            (_LIMITED.add if capacity else _LIMITED.discard)(index)
        super().__init__(torch.device("cuda", index), int(min(capacity or total, total) * USABLE_SHARE))
        self.streams = {place: torch.cuda.Stream(index) for place in Place}

    def borrow(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind) -> torch.Tensor:
        return self.empty(numel, dtype, place, kind)  # torch caches both device and pinned blocks

    def _allocate(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind) -> torch.Tensor:
        if place == Place.HOST:
            # Optimizer state is stepped where it lies, so it need not take scarce pinned memory.
            return torch.empty(numel, dtype=dtype, pin_memory=kind != Kind.OPTIMIZER)
        return torch.empty(numel, dtype=dtype, device=self.torch_device)

    def _start_copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        stream = self.streams[to]
        # Queued kernels may still write the source, or use the block that the allocator gave the target.
        stream.wait_stream(torch.cuda.current_stream(self.torch_device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        # No record_stream, which would delay the block's reuse: callers wait before they free either side.
        done = stream.record_event()
        if to == Place.HOST:
            return done.synchronize
        return lambda: torch.cuda.current_stream(self.torch_device).wait_event(done)

    def behind_uploads(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.streams[Place.DEVICE])

    def used(self) -> int:
        return torch.cuda.memory_allocated(self.torch_device)

    def _peak_since_reset(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.torch_device)
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return peak

    def synchronize(self) -> None:
        for stream in self.streams.values():
            stream.synchronize()

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            yield
        except OutOfDeviceMemory:
            raise
        except torch.OutOfMemoryError as error:
            raise OutOfDeviceMemory(str(error)) from error
