"""The one interface to the compute device, and its ledger of model data."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import Any, Protocol

import psutil
import torch

from colo_plugin.config import format_bytes
from colo_plugin.memory.pool import BufferPool


class Place(StrEnum):
    DEVICE = "device"
    HOST = "host"


class Kind(StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"


class OutOfDeviceMemory(torch.OutOfMemoryError):
    def __init__(self, detail: str) -> None:
        # accelerate's find_executable_batch_size looks for the last words.
        super().__init__(
            f"out of device memory: {detail} Use gradient checkpointing, offload_activations, a smaller microbatch, "
            "placement='auto', or more devices with a higher zero_stage, tp_degree, pp_degree or cp_degree, so as not "
            "to run out of memory."
        )


Wait = Callable[[], None]


def no_wait() -> None:
    pass


class Spillable(Protocol):
    """Activations that may leave the device when `auto` wants their room."""

    input_bytes: int  # what a layer adds to them

    def device_bytes(self) -> int: ...

    def start_downloads(self, nbytes: int) -> None:
        """Of the oldest, until `nbytes` are on their way. The tp ranks call it together, with one figure."""

    def finish_downloads(self) -> None:
        """Their memory is free afterwards."""


class Device:
    """The CPU as the compute device, with no limit. Subclasses add a separate memory."""

    name = "cpu"
    is_separate = False  # whether the host's memory is another one

    def __init__(self, torch_device: torch.device, capacity: int | None = None) -> None:
        self.torch_device = torch_device
        self.capacity = capacity or sys.maxsize
        self.held: Counter[tuple[Place, Kind]] = Counter()
        self._totals: Counter[Place] = Counter()
        self.moved: Counter[Place] = Counter()  # bytes, by destination
        self.entries: dict[int, Place] = {}
        self.peak = 0
        self._process = psutil.Process()
        self._pool = BufferPool()
        self.on_shortage: Callable[[], None] = no_wait  # frees what it can, before an allocation is tried again
        self.spillable: Spillable | None = None

    @torch.inference_mode(False)  # a buffer that an evaluation makes may be written in training
    def empty(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind, is_copied: bool = True) -> torch.Tensor:
        """On the host, only what `is_copied` to or from the device in every step takes scarce pinned memory."""
        is_pinned = place == Place.HOST and is_copied and kind != Kind.OPTIMIZER
        return self.enter(self._allocate(numel, dtype, place, is_pinned), place, kind)

    @torch.inference_mode(False)
    def borrow(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind) -> torch.Tensor:
        """Like `empty`, for a buffer of a size that is soon freed and soon needed again."""
        with self.on_host():
            return self.enter(self._pool.empty(numel, dtype), place, kind)

    def release_cached_buffers(self) -> None:
        """Those that `borrow` keeps for reuse."""
        for blocks in self._pool.free.values():
            blocks.clear()

    @torch.inference_mode(False)
    def pinned_bytes(self, nbytes: int) -> torch.Tensor:
        """Host memory that is not model data."""
        return self._allocate(nbytes, torch.uint8, Place.HOST, is_pinned=True)

    def _allocate(self, numel: int, dtype: torch.dtype, place: Place, is_pinned: bool) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype)

    def enter(self, tensor: torch.Tensor, place: Place, kind: Kind) -> torch.Tensor:
        """Count a tensor's storage as model data for as long as it lives."""
        storage = tensor.untyped_storage()
        if id(storage) not in self.entries:
            self.entries[id(storage)] = place
            self.held[place, kind] += storage.nbytes()
            self._totals[place] += storage.nbytes()
            weakref.finalize(storage, self._strike, id(storage), kind, storage.nbytes()).atexit = False
        return tensor

    def _strike(self, key: int, kind: Kind, nbytes: int) -> None:
        place = self.entries.pop(key)
        self.held[place, kind] -= nbytes
        self._totals[place] -= nbytes

    def model_bytes(self, place: Place = Place.DEVICE) -> int:
        return self._totals[place]

    def copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        """Start a copy between the host and the device. Call the result before using `target` or freeing either."""
        self.moved[to] += target.nbytes
        return self._start_copy(target, source, to)

    def _start_copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        target.copy_(source)
        return no_wait

    def copy_unseen(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        """Like `copy`, for host memory that only such copies touch. Only the device waits for it, never the host."""
        return self.copy(target, source, to)

    def add_to_host(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        """Start adding a flat tensor on the device to one on the host. Call the result as that of `copy`."""
        self.moved[Place.HOST] += source.nbytes
        return self._start_adding(target, source)

    def _start_adding(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        def add() -> None:
            with self.on_host():
                target.add_(source)

        return add

    def in_background(self, task: Callable[[], None]) -> Wait:
        """Start work on host tensors, after any that was started before."""
        task()
        return no_wait

    def moved_to(self, tensor: torch.Tensor, place: Place, kind: Kind, is_copied: bool = True) -> torch.Tensor:
        """A finished copy of `tensor`, which lies in the other place."""
        target = self.empty(tensor.numel(), tensor.dtype, place, kind, is_copied).view(tensor.shape)
        self.copy(target, tensor, place)()
        return target

    def used(self) -> int:
        return self._process.memory_info().rss

    def take_peak(self) -> int:
        """The most bytes in use since the last call."""
        recent = self._peak_since_reset()
        self.peak = max(self.peak, recent)
        return recent

    def _peak_since_reset(self) -> int:
        return self.used()

    def finish_uploads(self) -> None:
        """Before the host changes what they read."""

    def finish_background(self) -> None:
        """Before anything else touches what `in_background` works on."""

    def synchronize(self) -> None:
        """Wait for all copies and all background work."""

    def all_cores(self) -> AbstractContextManager[Any]:
        """The context of large operations on the host's tensors."""
        return nullcontext()

    def computing(self) -> AbstractContextManager[Any]:
        """The context of forward and backward passes."""
        return nullcontext()

    def scoring(self) -> AbstractContextManager[Any]:
        """The context of the script's own code around a pass, such as its loss."""
        return nullcontext()

    def stepping(self) -> AbstractContextManager[Any]:
        """The context of the optimizer, which works on each tensor where it lies."""
        return nullcontext()

    def behind_uploads(self) -> AbstractContextManager[Any]:
        """Work started in this context queues behind the copies to the device, and does not hold up compute."""
        return nullcontext()

    def on_host(self) -> AbstractContextManager[Any]:
        """The context of work that may touch the host's tensors."""
        return nullcontext()

    def require(self, nbytes: int, what: str) -> None:
        if nbytes > self.capacity:
            raise OutOfDeviceMemory(
                f"{what} need {nbytes} bytes ({format_bytes(nbytes)}), and the device has {self.capacity} "
                f"({format_bytes(self.capacity)})."
            )
