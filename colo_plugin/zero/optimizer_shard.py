"""A chunk's optimizer state."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

import torch

from colo_plugin.memory.device import Device, Kind, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.footprint import ASSUMED_STATES
from colo_plugin.zero.param_shard import ParamShard
from colo_plugin.zero.param_slice import OptimizerState, ParamSlice


class OptimizerShard:
    """Owns the slices that this rank updates, and float32 master weights for half-precision ones.

    The moments belong to the user's optimizers. They are kept wherever the stored weights are.
    """

    def __init__(self, params: Sequence[ManagedParam], weights: ParamShard, device: Device) -> None:
        self.params = params
        self.weights = weights
        self.device = device
        self.master_dtype = params[0].spec.dtypes.master
        self.master: torch.Tensor | None = None
        self.slices: dict[ManagedParam, ParamSlice] = {}
        # Empty until there is an optimizer, which evaluation does without.
        self.states: weakref.WeakValueDictionary[int, OptimizerState] = weakref.WeakValueDictionary()
        self.add_slices()

    def add_slices(self) -> None:
        for param in self.params:
            overlap = self.weights.layout.overlap(param.spec.name, with_shard=True)
            if param.spec.is_trainable and overlap.stop and param not in self.slices:
                self.slices[param] = ParamSlice(param, overlap.start, overlap.stop, overlap.within)

    def attach(self, state: OptimizerState) -> None:
        self.states[id(state)] = state
        if self.master_dtype and self.master is None:
            length = self.weights.layout.shard_length
            self.master = self.device.empty(length, self.master_dtype, self.weights.place, Kind.OPTIMIZER)
            self.reset_master()
        self._point_slices()

    def _stored_shard(self) -> torch.Tensor:
        return self.weights.layout.local_shard(self.weights.stored)

    def _point_slices(self) -> None:
        values = self._stored_shard() if self.master is None else self.master
        for param_slice in self.slices.values():
            param_slice.stepped.data = param_slice.view(values)

    def reset_master(self) -> None:
        if self.master is not None:
            self.master.copy_(self._stored_shard())

    def take_edits(self) -> None:
        """Where the script changed a weight, the master follows. Elsewhere it keeps its precision."""
        if self.master is not None:
            for param in (param for param in self.params if param.may_be_edited):  # frozen ones too
                within = self.weights.layout.overlap(param.spec.name, with_shard=True).within
                master, stored = self.master[within], self._stored_shard()[within]
                torch.where(master.to(stored.dtype) == stored, master, stored, out=master)

    def write_back(self) -> None:
        """After a step."""
        if self.master is not None:
            self._stored_shard().copy_(self.master)

    @property
    def bytes_of_first_step(self) -> int:
        """The moments that the optimizer has yet to make."""
        states = list(self.states.values())
        sliced = (param for param in self.slices if not any(param in state.stepped_whole for state in states))
        waiting = (self.slices[param].stepped for param in sliced)
        return ASSUMED_STATES * sum(each.nbytes for each in waiting if not any(state.get(each) for state in states))

    def _state_tensors(self) -> Iterator[tuple[torch.Tensor, bool]]:
        """Each with whether it must lie beside the weights."""
        for state in list(self.states.values()):
            for param_slice in self.slices.values():
                tensors = filter(torch.is_tensor, state.get(param_slice.stepped, {}).values())
                yield from ((tensor, bool(tensor.dim()) or state.counters_follow) for tensor in tensors)

    def count_state(self) -> None:
        for tensor, _ in self._state_tensors():
            self.device.enter(tensor, self.weights.place, Kind.OPTIMIZER)

    def follow_weights(self) -> None:
        """They have just moved."""
        place: Place = self.weights.place
        if self.master is not None:
            self.master = self.device.moved_to(self.master, place, Kind.OPTIMIZER)
        if self.states:
            self._point_slices()
        for tensor, follows in self._state_tensors():
            if follows:
                tensor.data = self.device.moved_to(tensor, place, Kind.OPTIMIZER)  # the script may hold the object
