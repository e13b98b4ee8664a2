"""A device emulated on the CPU, which enforces a GPU's rules."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from colo_plugin.memory.device import Device, Kind, Place, Wait


class EmulatedDevice(Device):
    """Given a capacity, it counts every live byte, activations included, and checks each operation's inputs.

    That doubles the step time, so with no capacity it counts model data only.
    """

    name = "emulated"
    is_separate = True

    def __init__(self, capacity: int | None = None) -> None:
        super().__init__(torch.device("cpu"), capacity)
        self.is_strict = capacity is not None
        self.live: set[int] = set()
        self.live_bytes = self.recent_peak = 0
        self.unfinished: list[tuple[int, int]] = []  # the addresses that copies are still filling
        self.is_checking, self.is_inside = True, False

    def _allocate(self, numel: int, dtype: torch.dtype, place: Place, kind: Kind) -> torch.Tensor:
        with self.on_host():
            return torch.empty(numel, dtype=dtype)

    def enter(self, tensor: torch.Tensor, place: Place, kind: Kind) -> torch.Tensor:
        if place == Place.DEVICE:
            self.count(tensor)
        return super().enter(tensor, place, kind)

    def count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self.live:
            self.require(self.live_bytes + storage.nbytes(), "the live tensors")
            self.live.add(id(storage))
            self.live_bytes += storage.nbytes()
            self.recent_peak = max(self.recent_peak, self.live_bytes)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes()).atexit = False

    def _forget(self, key: int, nbytes: int) -> None:
        self.live.remove(key)
        self.live_bytes -= nbytes

    def check(self, operation: object, tensor: torch.Tensor) -> None:
        if self.entries.get(id(tensor.untyped_storage())) == Place.HOST:
            raise RuntimeError(f"{operation} computes on a tensor that is on the host, not the emulated device.")
        if any(start <= tensor.data_ptr() < stop for start, stop in self.unfinished):
            raise RuntimeError(f"{operation} reads an asynchronous copy that nobody waited for.")

    def _start_copy(self, target: torch.Tensor, source: torch.Tensor, to: Place) -> Wait:
        addresses = (target.data_ptr(), target.data_ptr() + target.nbytes)
        self.unfinished.append(addresses)

        def finish() -> None:
            # The bytes arrive as late as they may, so code that does not wait reads garbage even when unchecked.
            self.unfinished.remove(addresses)
            with self.on_host():
                target.copy_(source)

        return finish

    def used(self) -> int:
        return self.live_bytes

    def _peak_since_reset(self) -> int:
        peak, self.recent_peak = self.recent_peak, self.live_bytes
        return peak

    def computing(self) -> AbstractContextManager[Any]:
        return _Rules(self) if self.is_strict and not self.is_inside else nullcontext()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        was_checking, self.is_checking = self.is_checking, False
        try:
            yield
        finally:
            self.is_checking = was_checking


class _Rules(TorchDispatchMode):
    def __init__(self, device: EmulatedDevice) -> None:
        super().__init__()
        self.device = device

    def __enter__(self) -> Any:
        self.device.is_inside = True
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.device.is_inside = False
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a deferred tensor first turns into real ones, which come back here
        if not self.device.is_checking or func.is_view:
            return func(*args, **(kwargs or {}))
        for tensor in _with_storage((args, kwargs)):
            self.device.check(func, tensor)
        result = func(*args, **(kwargs or {}))
        for tensor in _with_storage(result):
            self.device.count(tensor)
        return result


def _with_storage(tree: Any) -> list[torch.Tensor]:
    kinds = (torch.Tensor, torch.nn.Parameter)
    return [x for x in tree_leaves(tree) if type(x) in kinds and not x.is_meta and x.layout == torch.strided]
