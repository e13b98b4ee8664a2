"""A device emulated on the CPU, which enforces a GPU's rules."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from colo_plugin.memory.device import Device, Kind, Place, Wait

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Rule(Enum):
    """Which results are on the device. Every tensor is really on the CPU, so nothing else tells."""

    COMPUTING = auto()  # all, and no input may be the host's
    SCORING = auto()  # those made from the device's tensors, or from none
    STEPPING = auto()  # those made from the device's tensors
    ON_HOST = auto()  # none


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
        self.live_bytes = 0
        self.recent_peak = 0
        self.unfinished: list[tuple[int, int]] = []  # the addresses that copies are still filling
        self.rule = _Rule.ON_HOST
        self.is_watching = False

    def _allocate(self, numel: int, dtype: torch.dtype, place: Place, is_pinned: bool) -> torch.Tensor:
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
        return self._under(_Rule.COMPUTING)

    def scoring(self) -> AbstractContextManager[Any]:
        return self._under(_Rule.SCORING)

    def stepping(self) -> AbstractContextManager[Any]:
        return self._under(_Rule.STEPPING)

    def on_host(self) -> AbstractContextManager[Any]:
        return self._under(_Rule.ON_HOST)

    @contextmanager
    def _under(self, rule: _Rule) -> Iterator[None]:
        before = (self.rule, self.is_watching)
        starts_watching = self.is_strict and not self.is_watching and rule != _Rule.ON_HOST
        self.rule = rule
        self.is_watching |= starts_watching
        try:
            with _Watcher(self) if starts_watching else nullcontext():
                yield
        finally:
            self.rule, self.is_watching = before


class _Watcher(TorchDispatchMode):
    def __init__(self, device: EmulatedDevice) -> None:
        super().__init__()
        self.device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise dynamo would compile nothing."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = self.device
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a deferred tensor first turns into real ones, which come back here
        if device.rule == _Rule.ON_HOST or func.is_view:
            return func(*args, **(kwargs or {}))
        inputs = _with_storage([*args, *(kwargs or {}).values()])
        if device.rule == _Rule.COMPUTING:
            for tensor in inputs:
                device.check(func, tensor)
        result = func(*args, **(kwargs or {}))
        for tensor in self._on_device(inputs, _with_storage([result])):
            device.count(tensor)
        return result

    def _on_device(self, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> list[torch.Tensor]:
        device = self.device
        if device.rule == _Rule.COMPUTING or (device.rule == _Rule.SCORING and not inputs):
            return results
        given = [id(tensor.untyped_storage()) for tensor in inputs]
        if len(results) > 1 and len(results) <= len(inputs):  # a foreach operation, whose lists may span both places
            pairs = zip(given, results, strict=False)
            return [result for key, result in pairs if key in device.live and id(result.untyped_storage()) not in given]
        is_on_device = any(key in device.live for key in given) and Place.HOST not in map(device.entries.get, given)
        return [result for result in results if is_on_device and id(result.untyped_storage()) not in given]


def _with_storage(values: Iterable[Any]) -> list[torch.Tensor]:
    """An operator's tensors are at most one list deep, and a general tree walk would cost more than the operator."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _with_storage(value)
        elif type(value) in _PLAIN_TENSORS and not value.is_meta and value.layout == torch.strided:
            found.append(value)
    return found
