"""A chunk's weights."""

from __future__ import annotations

import torch

from colo_plugin.comm.group import Group, Pending
from colo_plugin.memory.device import Device, Kind, Place, Wait, no_wait
from colo_plugin.params.spec import ParamSpec
from colo_plugin.tensor.sharded_tensor import ShardedTensor
from colo_plugin.zero.chunking import FlatLayout, Overlap
from colo_plugin.zero.working_copy import WorkingCopy


class ParamShard:
    """Owns `stored`, on the device or the host: this rank's shard at ZeRO stage 3, and the whole chunk below it.

    Where that is not the whole on the device, `gathered` is a copy to compute with, cast to the compute dtype before
    it travels unless the model needs the exact values. Only `stored` is ever updated.
    """

    def __init__(self, spec: ParamSpec, layout: FlatLayout, group: Group, device: Device, place: Place) -> None:
        self.layout = layout
        self.group = group
        self.device = device
        self.place = place
        self.dtype = spec.dtypes.stored
        self.gathered_dtype = spec.dtypes.gathered
        self.is_sharded = spec.zero_stage == 3
        self.gathered = WorkingCopy(device, Kind.PARAMETERS, self.reshard)
        self.finish_update: Wait = no_wait  # the host may still be stepping `stored`
        self.is_cast_stale = True
        self._host_cast: torch.Tensor | None = None  # `stored` in the gathered dtype, which is half the upload
        self._arriving: Wait | None = None
        self._views: dict[str, torch.Tensor] = {}
        length = layout.shard_length if self.is_sharded else layout.length
        stored = device.empty(length, self.dtype, place, Kind.PARAMETERS, self._is_stored_copied)
        with device.all_cores():
            self._keep(stored.zero_())

    def _keep(self, stored: torch.Tensor) -> None:
        self.stored = stored
        self._tensor = self._as_sharded(stored)

    def _as_sharded(self, shard: torch.Tensor) -> ShardedTensor:
        return ShardedTensor.from_shard(shard, self.group if self.is_sharded else Group.alone())

    @property
    def is_cast(self) -> bool:
        return self.gathered_dtype != self.dtype

    @property
    def steps_all_it_stores(self) -> bool:
        return self.is_sharded or self.group.size == 1

    @property
    def _is_stored_copied(self) -> bool:
        """Whether `stored` itself is copied between the host and the device in every step."""
        return not (self.is_cast and self.steps_all_it_stores)

    def nbytes(self, dtype: torch.dtype) -> int:
        """Of the unsharded weights."""
        return self.layout.length * dtype.itemsize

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

    def start_gather(self, dtype: torch.dtype) -> None:
        """Bring the whole weights to the device. If they are sharded, every rank of the group must join."""
        self.reshard()
        flat = self.device.borrow(self.layout.length, dtype, Place.DEVICE, Kind.PARAMETERS)
        self.gathered.hold(flat)
        self._arriving = self._fill(flat, self._tensor)

    def join_gather(self, dtype: torch.dtype) -> None:
        """Take part in a gather that only other ranks need."""
        self._finish_gather()
        flat = self.gathered.payload
        if flat is not None and flat.dtype == dtype:
            self._tensor.shard()
            self._tensor.gather(flat)  # in the order of compute, since kernels may be reading these bytes
            return
        flat = self.device.borrow(self.layout.length, dtype, Place.DEVICE, Kind.PARAMETERS)
        self._fill(flat, self._as_sharded(self.stored))()

    def _fill(self, flat: torch.Tensor, tensor: ShardedTensor) -> Wait:
        target = tensor.group.local_shard(flat)
        if self.place == Place.DEVICE:
            target.copy_(self.stored)
            return _all_gather(tensor, flat).wait
        arriving = self.device.copy(target, self._on_host(flat.dtype), Place.DEVICE)
        if not self.is_sharded:
            tensor.gather(flat)
            return arriving
        with self.device.behind_uploads():
            arriving()
            return _all_gather(tensor, flat).wait

    def _on_host(self, dtype: torch.dtype) -> torch.Tensor:
        self.finish_update()
        if dtype == self.dtype:
            return self.stored
        if self._host_cast is None:
            self._host_cast = self.device.empty(len(self.stored), dtype, Place.HOST, Kind.PARAMETERS)
            self.is_cast_stale = True
        if self.is_cast_stale:
            self.device.finish_uploads()
            with self.device.on_host(), self.device.all_cores():
                self.refresh_cast()
        return self._host_cast

    def refresh_cast(self) -> None:
        """No upload may be in flight."""
        if self._host_cast is not None:
            self._host_cast.copy_(self.stored)
            self.is_cast_stale = False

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

    def forget_copies(self) -> None:
        """`stored` has changed, or is about to."""
        self.reshard()
        self.is_cast_stale = True

    def all_gather_update(self) -> Wait:
        """Below stage 3, each rank has stepped its shard of `stored`, and needs the others'."""
        if self.steps_all_it_stores:
            return no_wait
        layout = self.layout
        if self.place == Place.DEVICE:
            return _all_gather(ShardedTensor.from_shard(layout.local_shard(self.stored), self.group), self.stored).wait
        flat = self.device.borrow(layout.length, self.dtype, Place.DEVICE, Kind.PARAMETERS)
        self.device.copy(layout.local_shard(flat), layout.local_shard(self.stored), Place.DEVICE)()
        ShardedTensor.from_shard(layout.local_shard(flat), self.group).gather(flat)
        self.device.copy(self.stored, flat, Place.HOST)()
        return no_wait

    def move_to(self, place: Place) -> None:
        self.reshard()
        self.device.synchronize()
        self.place = place
        self._host_cast = None
        self._keep(self.device.moved_to(self.stored, place, Kind.PARAMETERS, self._is_stored_copied))


def _all_gather(tensor: ShardedTensor, out: torch.Tensor) -> Pending:
    pending = tensor.gather(out, async_op=True)
    assert pending is not None
    return pending
