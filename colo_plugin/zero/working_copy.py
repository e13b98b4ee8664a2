"""A whole chunk's buffer, for as long as a layer needs it."""

from __future__ import annotations

from collections.abc import Callable

from colo_plugin.memory.device import Device, Kind, Place
from colo_plugin.memory.stateful import StatefulTensor, TensorState


class WorkingCopy(StatefulTensor):
    """It exists only on the device. Evicting it means dropping it, once `on_evict` has made its value safe."""

    def __init__(self, device: Device, kind: Kind, on_evict: Callable[[], None]) -> None:
        super().__init__(None, device, Place.DEVICE, kind)
        self.on_evict = on_evict

    def evict(self) -> None:
        self.on_evict()

    def free(self) -> None:
        if self.payload is not None:
            self.trans_state(TensorState.HOLD)
            self.trans_state(TensorState.FREE)
