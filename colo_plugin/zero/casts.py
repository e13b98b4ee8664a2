"""Under autocast, whole float32 weights are cast once per step instead of for each matmul."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from colo_plugin.memory.device import Device, Kind, Place
from colo_plugin.params.parameter import Cast, ManagedParam

MARGIN = 1.1  # on the first step's memory


class Casts:
    """Keeps each cast on its parameter, which drops it when the script edits the weight.

    The copies take half as much again as the weights, so they are kept only if the first step left that much room.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.has_room: bool | None = None
        self._params: set[ManagedParam] = set()
        self._sizes: dict[ManagedParam, int] = {}

    def read(self, param: ManagedParam, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        version = 0 if param.leaf is None else param.leaf._version
        cast = param.cast
        if cast is not None and cast.version == version and cast.values.dtype == dtype:
            return cast.values
        if param.context.state.is_probing:
            return values.to(dtype)
        if not self.has_room:
            self._sizes[param] = values.numel() * dtype.itemsize
            return values.to(dtype)
        with torch.inference_mode(False):
            param.cast = Cast(self.device.enter(values.to(dtype), Place.DEVICE, Kind.PARAMETERS), version)
        self._params.add(param)
        return param.cast.values

    def drop(self, params: Iterable[ManagedParam]) -> None:
        for param in params:
            param.cast = None

    def before_forward(self) -> None:
        """An edit through a tensor that the script holds leaves no trace."""
        self.drop(param for param in self._params if param.is_exposed)

    def before_update(self) -> None:
        self.drop(param for param in self._params if param.spec.is_trainable)

    def after_update(self) -> None:
        if self.has_room is None and self._sizes:
            device = self.device
            device.take_peak()
            # The first backward pass ran without the optimizer's moments.
            expected = MARGIN * device.peak + device.held[Place.DEVICE, Kind.OPTIMIZER]
            self.has_room = expected + sum(self._sizes.values()) <= device.capacity
