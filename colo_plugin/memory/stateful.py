"""A payload with a place and a state."""

from __future__ import annotations

from enum import Enum

import torch

from colo_plugin.memory.choice import default_device
from colo_plugin.memory.device import Device, Kind, Place


class TensorState(Enum):
    FREE = "free"  # no payload
    HOLD = "hold"  # has a payload, and may be evicted
    COMPUTE = "compute"  # in use on the device


LEGAL_MOVES = {
    TensorState.FREE: {TensorState.HOLD},
    TensorState.HOLD: {TensorState.COMPUTE, TensorState.FREE},
    TensorState.COMPUTE: {TensorState.HOLD},
}


class StatefulTensor:
    """A payload with a place and a state. One that is in compute is never evicted."""

    def __init__(
        self,
        payload: torch.Tensor | None = None,
        device: Device | None = None,
        place: Place | str = Place.DEVICE,
        kind: Kind = Kind.PARAMETERS,
    ) -> None:
        self.device = device or default_device()
        self.place = Place(place)
        self.kind = kind
        self.state = TensorState.FREE
        self.payload: torch.Tensor | None = None
        if payload is not None:
            self.hold(payload)

    @property
    def nbytes(self) -> int:
        return 0 if self.payload is None else self.payload.nbytes

    def trans_state(self, state: TensorState) -> None:
        if state != self.state and state not in LEGAL_MOVES[self.state]:
            raise RuntimeError(f"A tensor cannot go from {self.state.value} to {state.value}.")
        if state == TensorState.FREE:
            self.payload = None
        elif self.payload is None:
            raise RuntimeError(f"A tensor needs a payload to be in {state.value}. Call hold() with one.")
        elif state == TensorState.COMPUTE:
            self.move_to(Place.DEVICE)
        self.state = state

    def hold(self, payload: torch.Tensor) -> None:
        """Take a payload that lies in this tensor's place."""
        self.payload = self.device.enter(payload, self.place, self.kind)
        self.trans_state(TensorState.HOLD)

    def move_to(self, place: Place | str) -> None:
        """Copy the payload to `place` and free the source."""
        if place != self.place:
            if self.state == TensorState.COMPUTE:
                raise RuntimeError("A tensor in compute cannot leave the device.")
            if self.payload is not None:
                self.payload = self.device.moved_to(self.payload, Place(place), self.kind)
            self.place = Place(place)

    def evict(self) -> None:
        """Give up the device's memory without losing the value."""
        self.move_to(Place.HOST)
