"""The gradients of weights that several pipeline stages hold, such as a tied embedding and head."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.device import Kind, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.pager import Pager


class TiedGradients:
    def __init__(self, mesh: ParallelMesh, chunks: Sequence[Chunk], pager: Pager, offloads: bool) -> None:
        self.mesh = mesh
        self.chunks = chunks
        self.pager = pager
        self.device = pager.device
        self.offloads = offloads

    def _tied_chunks(self, learning: Collection[ManagedParam]) -> Iterator[tuple[Chunk, Group]]:
        for chunk in self.chunks:
            pp_stages = chunk.spec.common.pp_stages
            if len(pp_stages) > 1 and any(param in learning for param in chunk.params):
                group = self.mesh.across_stages(pp_stages)
                assert group is not None
                yield chunk, group

    def sum_across_stages(self, learning: Collection[ManagedParam]) -> None:
        """`learning` got a gradient on any rank."""
        for chunk, group in self._tied_chunks(learning):
            bucket = chunk.gradient
            if not bucket.has_shard:
                with self.pager.context.using(is_last_backward=True):
                    self.pager.reduce([chunk])
                self.pager.reductions.finish()
            if self.offloads:
                self.pager.make_room(bucket.shard_nbytes)
            assert bucket.shard is not None
            if chunk.place == Place.DEVICE:
                group.all_reduce(bucket.shard).wait()
                continue
            on_device = self.device.moved_to(bucket.shard, Place.DEVICE, Kind.GRADIENTS)
            group.all_reduce(on_device).wait()
            self.device.copy(bucket.shard, on_device, Place.HOST)()

    def undo_sum(self, learning: Collection[ManagedParam]) -> None:
        """Leave the sum on one stage, or the next would count it twice."""
        for chunk, group in self._tied_chunks(learning):
            if group.index and chunk.gradient.has_shard and chunk.gradient.shard is not None:
                with self.device.on_host():
                    chunk.gradient.shard.zero_()
