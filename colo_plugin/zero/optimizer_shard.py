"""A chunk's optimizer state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from colo_plugin.memory.device import Device, Kind, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.footprint import ASSUMED_STATES
from colo_plugin.zero.param_shard import ParamShard
from colo_plugin.zero.param_slice import ParamSlice

OptimizerState = Mapping[torch.Tensor, dict[str, Any]]


class OptimizerShard:
    """Owns the slices that this rank updates, and float32 master weights for half-precision ones.

    The moments belong to the user's optimizer. They are kept wherever the stored weights are.
    """

    def __init__(self, params: Sequence[ManagedParam], weights: ParamShard, device: Device) -> None:
        self.weights = weights
        self.device = device
        self.master_dtype = params[0].spec.dtypes.master
        self.slices: list[ParamSlice] = []
        for param in params:
            overlap = weights.layout.overlap(param.spec.name, with_shard=True)
            if param.spec.is_trainable and overlap.stop:
                self.slices.append(ParamSlice(param, overlap.start, overlap.stop, overlap.within))
        self.master: torch.Tensor | None = None
        self.state: OptimizerState | None = None  # until there is an optimizer, which evaluation does without
        self.counters_follow = False  # fused optimizers keep their step counts beside the parameters

    def attach(self, state: OptimizerState, counters_follow: bool) -> None:
        self.state = state
        self.counters_follow = counters_follow
        if self.master_dtype and self.master is None:
            length = self.weights.layout.shard_length
            self.master = self.device.empty(length, self.master_dtype, self.weights.place, Kind.OPTIMIZER)
            self.reset_master()
        self._point_slices()

    def _stored_shard(self) -> torch.Tensor:
        return self.weights.layout.local_shard(self.weights.stored)

    def _point_slices(self) -> None:
        values = self._stored_shard() if self.master is None else self.master
        for param_slice in self.slices:
            param_slice.stepped.data = param_slice.view(values)

    def reset_master(self) -> None:
        if self.master is not None:
            self.master.copy_(self._stored_shard())

    def write_back(self) -> None:
        """After a step."""
        if self.master is not None:
            self._stored_shard().copy_(self.master)

    @property
    def bytes_of_first_step(self) -> int:
        """The moments that the optimizer has yet to make."""
        state = self.state or {}
        return ASSUMED_STATES * sum(each.stepped.nbytes for each in self.slices if each.stepped not in state)

    def _state_tensors(self) -> Iterator[tuple[dict[str, Any], str]]:
        for param_slice in self.slices:
            state = (self.state or {}).get(param_slice.stepped, {})
            yield from ((state, key) for key, value in state.items() if isinstance(value, torch.Tensor))

    def count_state(self) -> None:
        for state, key in self._state_tensors():
            self.device.enter(state[key], self.weights.place, Kind.OPTIMIZER)

    def follow_weights(self) -> None:
        """They have just moved."""
        place: Place = self.weights.place
        if self.master is not None:
            self.master = self.device.moved_to(self.master, place, Kind.OPTIMIZER)
        if self.state is not None:
            self._point_slices()
        for state, key in self._state_tensors():
            if state[key].dim() or self.counters_follow:
                state[key] = self.device.moved_to(state[key], place, Kind.OPTIMIZER)
