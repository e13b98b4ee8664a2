"""A CUDA device: pinned host buffers, a copy stream each way, and the allocator's statistics."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.memory.device import Device, Kind, OutOfDeviceMemory, Place, Wait
from colo_plugin.memory.host import num_host_threads, using_threads
from colo_plugin.memory.host_worker import HostWorker
from colo_plugin.memory.pinned import pinned_empty

# The CUDA context, NCCL's buffers and fragmentation take the rest.
USABLE_SHARE = 0.9
_LIMITED: set[int] = set()  # the GPUs whose allocator an earlier job of this process has limited


def _expand_segments() -> None:
    """Whole layers that come and go among activations would otherwise leave the device in pieces too small to use."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments" not in given and torch.cuda.get_allocator_backend() == "native":
        # torch resets some of the settings that it is not given again.
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [given, "expandable_segments:True"])))


class CudaDevice(Device):
    """A GPU, with a stream for each direction of copy and pinned host buffers."""

    name = "cuda"
    is_separate = True

    def __init__(self, torch_device: torch.device, capacity: int | None = None, offloads: bool = False) -> None:
        index = torch.cuda.current_device() if torch_device.index is None else torch_device.index
        total = torch.cuda.get_device_properties(index).total_memory
        if capacity or index in _LIMITED:
            torch.cuda.set_per_process_memory_fraction(min((capacity or total) / total, 1.0), index)
            (_LIMITED.add if capacity else _LIMITED.discard)(index)
        super().__init__(torch.device("cuda", index), int(min(capacity or total, total) * USABLE_SHARE))
        if offloads:
            _expand_segments()
        self.streams = {place: torch.cuda.Stream(index) for place in Place}
        self.worker = HostWorker(self.torch_device, num_host_threads(ranks_per_machine()))
        self._busy: set[Place] = set()  # the streams with copies that the host has not waited for

    def borrow(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind) -> torch.Tensor:
        with suppress(torch.OutOfMemoryError):
            return self.empty(numel, dtype, place, kind)  # torch caches the device's blocks
        self.on_shortage()
        return self.empty(numel, dtype, place, kind)

    def _allocate(self, numel: int, dtype: torch.dtype, place: Place, is_pinned: bool) -> torch.Tensor:
        if is_pinned:
            return pinned_empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device="cpu" if place == Place.HOST else self.torch_device)

    def _start_copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        self._busy.add(to)
        done = self._enqueue_copy(target, source, to)
        return done.synchronize if to == Place.HOST else partial(self._compute_after, done)

    def copy_unseen(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        self.moved[to] += target.nbytes
        return partial(self._compute_after, self._enqueue_copy(target, source, to))

    def _enqueue_copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> torch.cuda.Event:
        stream = self.streams[to]
        # Queued kernels may still write the source, or use the block that the allocator gave the target.
        stream.wait_stream(torch.cuda.current_stream(self.torch_device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        # No record_stream, which would delay the block's reuse: callers wait before they free either side.
        return stream.record_event()

    def _compute_after(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self.torch_device).wait_event(event)

    def _start_adding(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        return self.worker.start_adding(target, source)

    def in_background(self, task: Callable[[], None]) -> Wait:
        return self.worker.submit(task)

    def all_cores(self) -> AbstractContextManager[Any]:
        return using_threads(self.worker.num_threads)

    def stepping(self) -> AbstractContextManager[Any]:
        return self.all_cores()

    def behind_uploads(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.streams[Place.DEVICE])

    def used(self) -> int:
        return torch.cuda.memory_allocated(self.torch_device)

    def _peak_since_reset(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.torch_device)
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return peak

    def _finish_copies(self, to: Place) -> None:
        if to in self._busy:
            self._busy.remove(to)
            self.streams[to].synchronize()

    def finish_uploads(self) -> None:
        self._finish_copies(Place.DEVICE)

    def finish_background(self) -> None:
        self.worker.finish()

    def synchronize(self) -> None:
        self.finish_background()
        for place in Place:
            self._finish_copies(place)

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            yield
        except OutOfDeviceMemory:
            raise
        except torch.OutOfMemoryError as error:
            raise OutOfDeviceMemory(str(error)) from error
