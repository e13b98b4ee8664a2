"""A chunk's weights."""

from __future__ import annotations

import torch

from colo_plugin.comm.group import Group, Pending
from colo_plugin.memory.device import Device, Kind, Place, Wait
from colo_plugin.params.spec import ParamSpec
from colo_plugin.tensor.sharded_tensor import ShardedTensor
from colo_plugin.zero.chunking import FlatLayout, Overlap
from colo_plugin.zero.working_copy import WorkingCopy


class ParamShard:
    """Owns `stored`, on the device or the host: this rank's shard at ZeRO stage 3, and the whole chunk below it.

    Where that is not the whole on the device, `gathered` is a copy to compute with. Only `stored` is ever updated.
    """

    def __init__(self, spec: ParamSpec, layout: FlatLayout, group: Group, device: Device, place: Place) -> None:
        self.layout = layout
        self.group = group
        self.device = device
        self.place = place
        self.dtype = spec.dtypes.stored
        self.is_sharded = spec.zero_stage == 3
        self.gathered = WorkingCopy(device, Kind.PARAMETERS, self.reshard)
        self._arriving: Wait | None = None
        self._views: dict[str, torch.Tensor] = {}
        length = layout.shard_length if self.is_sharded else layout.length
        self._keep(device.empty(length, self.dtype, place, Kind.PARAMETERS).zero_())

    def _keep(self, stored: torch.Tensor) -> None:
        self.stored = stored
        self._tensor = ShardedTensor.from_shard(stored, self.group if self.is_sharded else Group.alone())

    @property
    def nbytes(self) -> int:
        """Of the whole."""
        return self.layout.length * self.dtype.itemsize

    @property
    def needs_gather(self) -> bool:
        return self.is_sharded or self.place == Place.HOST

    @property
    def whole(self) -> torch.Tensor | None:
        """The flat weights on the device, which may still be arriving. `None` while they are away."""
        return self.gathered.payload if self.needs_gather else self.stored

    def overlap(self, name: str) -> Overlap:
        """Which of a parameter's elements are in `stored`."""
        return self.layout.overlap(name, with_shard=self.is_sharded)

    def read_flat(self) -> torch.Tensor:
        self._finish_gather()
        return self._tensor.payload if self.needs_gather else self.stored

    def read(self, name: str) -> torch.Tensor:
        if name not in self._views:
            assert self.whole is not None
            self._views[name] = self.layout.view(self.read_flat(), name).data  # with a version count of its own
        return self._views[name]

    def start_gather(self) -> None:
        """Bring the whole weights to the device. If they are sharded, every rank of the group calls it."""
        self._finish_gather()
        if (flat := self.gathered.payload) is not None:  # another rank asks for what this one already has
            self._tensor.shard()
            self._tensor.gather(flat)  # in the order of compute, since kernels may be reading these bytes
            return
        flat = self.device.borrow(self.layout.length, self.dtype, Place.DEVICE, Kind.PARAMETERS)
        self.gathered.hold(flat)
        target = self._tensor.group.local_shard(flat)
        if self.place == Place.DEVICE:
            target.copy_(self.stored)
            self._arriving = _all_gather(self._tensor, flat).wait
            return
        self._arriving = self.device.copy(target, self.stored, Place.DEVICE)
        if not self.is_sharded:
            self._tensor.gather(flat)
            return
        with self.device.behind_uploads():
            self._finish_gather()
            self._arriving = _all_gather(self._tensor, flat).wait

    def _finish_gather(self) -> None:
        if wait := self._arriving:
            self._arriving = None
            wait()

    def reshard(self) -> None:
        # Only references are dropped, never storage, so an operation that still holds a view stays valid.
        self._finish_gather()
        self._tensor.shard()
        self.gathered.free()
        self._views = {}

    def all_gather_update(self) -> Wait:
        """Below stage 3, each rank has stepped its shard of `stored`, and needs the others'."""
        if self.is_sharded or self.group.size == 1:
            return lambda: None
        layout = self.layout
        if self.place == Place.DEVICE:
            return _all_gather(ShardedTensor.from_shard(layout.local_shard(self.stored), self.group), self.stored).wait
        flat = self.device.borrow(layout.length, self.dtype, Place.DEVICE, Kind.PARAMETERS)
        self.device.copy(layout.local_shard(flat), layout.local_shard(self.stored), Place.DEVICE)()
        ShardedTensor.from_shard(layout.local_shard(flat), self.group).gather(flat)
        self.device.copy(self.stored, flat, Place.HOST)()
        return lambda: None

    def move_to(self, place: Place) -> None:
        self.reshard()
        self.place = place
        self._keep(self.device.moved_to(self.stored, place, Kind.PARAMETERS))


def _all_gather(tensor: ShardedTensor, out: torch.Tensor) -> Pending:
    pending = tensor.gather(out, async_op=True)
    assert pending is not None
    return pending
