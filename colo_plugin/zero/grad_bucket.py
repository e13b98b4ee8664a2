"""A chunk's gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.device import Device, Kind, Place, Wait, no_wait
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.chunking import FlatLayout
from colo_plugin.zero.tp_gradients import is_shared_over_tp, sum_over_tp
from colo_plugin.zero.working_copy import WorkingCopy


class GradBucket:
    """Backward writes into `working`, which is whole and on the device. `reduce` averages that into `shard`.

    Reductions add up, so one that comes too early, or that another rank asked for, costs only time.
    """

    def __init__(
        self,
        params: Sequence[ManagedParam],
        layout: FlatLayout,
        mesh: ParallelMesh,
        device: Device,
        place: Place,
        offloads: bool,
        on_evict: Callable[[], None],
    ) -> None:
        self.params = params
        self.spec = params[0].spec
        self.layout = layout
        self.shard_group = mesh.group(*self.spec.shard_axes)
        self.replicate_group = mesh.group(*self.spec.replicate_axes)
        self.device = device
        self.place = place
        # Under hybrid sharding the replicas are on other machines, so they all-reduce only once a step.
        self.defers_replicas = self.shard_group.size > 1 and self.replicate_group.size > 1 and not offloads
        self.working = WorkingCopy(device, Kind.GRADIENTS, on_evict)
        self.written: set[ManagedParam] = set()  # the rest of `working` is garbage
        self.shard: torch.Tensor | None = None
        self.has_shard = False  # between steps, `shard` is kept and holds garbage
        self.needs_all_reduce = False  # `shard` is an average over the shard group only
        self.finish_update: Wait = no_wait  # the host's step may still be reading `shard`
        self._kept_buffer: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Of the unsharded gradient."""
        return self.layout.length * self.spec.dtypes.reduced.itemsize * self.spec.is_trainable

    @property
    def shard_nbytes(self) -> int:
        return self.nbytes // self.shard_group.size

    @property
    def keeps_buffer(self) -> bool:
        """Whether the whole buffer stays on the device for good. `shard` is then a view of it."""
        return self.spec.zero_stage <= 1 and self.place == Place.DEVICE

    @property
    def bytes_to_reduce(self) -> int:
        """The device memory that `open` and `reduce` would allocate."""
        has_buffer = self.working.payload is not None or (self._kept_buffer is not None and not self.has_shard)
        needs_shard = self.shard is None and self.place == Place.DEVICE and not self.keeps_buffer
        return self.nbytes * (not has_buffer) + self.shard_nbytes * needs_shard

    def open(self) -> torch.Tensor:
        if self.working.payload is None:
            if self._kept_buffer is None and self.keeps_buffer and not self.has_shard:
                self._kept_buffer = self._new_buffer()
            self.working.hold(self._new_buffer() if self._kept_buffer is None or self.has_shard else self._kept_buffer)
        assert self.working.payload is not None
        return self.working.payload

    def _new_buffer(self) -> torch.Tensor:
        allocate = self.device.empty if self.keeps_buffer else self.device.borrow
        return allocate(self.layout.length, self.spec.dtypes.reduced, Place.DEVICE, Kind.GRADIENTS)

    def reduce(self, is_last: bool) -> Iterator[None]:
        """Every rank that shares this gradient calls it. It yields while bytes are in flight."""
        flat = self._close()
        is_first = not self.has_shard
        self.has_shard = True
        self.needs_all_reduce = self.defers_replicas
        part = self.layout.local_shard(flat)
        pending = self.shard_group.reduce_scatter(flat)
        num_terms = self.shard_group.size
        if self.replicate_group.size > 1 and not self.defers_replicas:
            # With no yield in between: under offloading, each rank resumes this at a moment of its own.
            pending.wait()
            pending = self.replicate_group.all_reduce(part)
            num_terms *= self.replicate_group.size
        if num_terms > 1 or self.place == Place.DEVICE:  # otherwise the download can start at once
            yield
        pending.wait()
        if flat is self._kept_buffer:
            self.shard = part.div_(num_terms) if num_terms > 1 else part
        else:
            yield from self._accumulate(part, 1 / num_terms, is_first)
        del flat, part
        if is_last:
            yield from self.average_over_replicas()

    def _close(self) -> torch.Tensor:
        flat = self.open()
        for param in self.params:
            if param not in self.written:
                self.layout.view(flat, param.spec.name).zero_()
        self.working.free()
        self.written = set()
        if shared := [param for param in self.params if is_shared_over_tp(param)]:
            sum_over_tp({param: self.layout.view(flat, param.spec.name) for param in shared})
        return flat

    def _accumulate(self, part: torch.Tensor, scale: float, is_first: bool) -> Iterator[None]:
        device = self.device
        if self.shard is None:
            self.shard = device.empty(len(part), part.dtype, self.place, Kind.GRADIENTS)
        if self.place == Place.HOST:
            if scale != 1:
                part.mul_(scale)  # the device is much the quicker
            self.finish_update()
            wait = device.copy(self.shard, part, Place.HOST) if is_first else device.add_to_host(self.shard, part)
            yield
            wait()
        elif is_first:
            torch.mul(part, scale, out=self.shard)
        else:
            self.shard.add_(part, alpha=scale)

    def average_over_replicas(self) -> Iterator[None]:
        """Hybrid sharding's all-reduce. It averages, so a part that was already averaged does not change."""
        if self.needs_all_reduce:
            assert self.shard is not None
            self.needs_all_reduce = False
            pending = self.replicate_group.all_reduce(self.shard)
            yield
            pending.wait()
            self.shard.div_(self.replicate_group.size)

    def ensure_shard(self) -> None:
        """Fills the gradient shard with zeros if nothing was reduced into it."""
        if not self.has_shard:
            if self.shard is None:
                dtype = self.spec.dtypes.reduced
                self.shard = self.device.empty(self.layout.shard_length, dtype, self.place, Kind.GRADIENTS)
            self.finish_update()
            self.shard.zero_()
            self.has_shard = True

    def abandon_buffers(self) -> None:
        """Switches to new buffers, so that a script's views keep their values, as after `p.grad = None` in torch."""
        old, self.shard, self._kept_buffer = self.shard, None, None
        if self.has_shard and old is not None:
            self.shard = self.device.empty(len(old), old.dtype, self.place, Kind.GRADIENTS).copy_(old)
        if (old := self.working.payload) is not None:
            self.working.free()
            self.working.hold(self._new_buffer().copy_(old))

    def clear(self) -> None:
        self.working.free()
        self.written = set()
        self.has_shard = False
        self.needs_all_reduce = False

    def move_to(self, place: Place) -> None:
        self.place = place
        self._kept_buffer = None
        shard = self.shard if self.has_shard else None
        self.shard = None
        if shard is not None:
            self.shard = self.device.moved_to(shard, place, Kind.GRADIENTS)
