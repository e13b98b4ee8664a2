"""The three parts of a chunk, which stay in one place together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.device import Device, Place, Wait, no_wait
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.chunking import ChunkSpec, FlatLayout
from colo_plugin.zero.grad_bucket import GradBucket
from colo_plugin.zero.optimizer_shard import OptimizerShard
from colo_plugin.zero.param_shard import ParamShard


class Chunk:
    """One flat buffer's worth of parameters: their weights, gradient and optimizer state, all in one `place`."""

    def __init__(
        self,
        index: int,
        spec: ChunkSpec,
        params: Sequence[ManagedParam],
        length: int,
        mesh: ParallelMesh,
        device: Device,
        place: Place,
        offloads: bool,
        evict_gradient: Callable[[Chunk], None],
    ) -> None:
        group = mesh.group(*spec.common.shard_axes)
        self.index = index
        self.spec = spec
        self.params = params
        self.is_tied = any(len(param.owners) > 1 for param in params)
        self.layout = FlatLayout(spec, length, mesh.tp.index, group.index, mesh.ep.index)
        self.weights = ParamShard(spec.common, self.layout, group, device, place)
        self.gradient = GradBucket(params, self.layout, mesh, device, place, offloads, partial(evict_gradient, self))
        self.optimizer = OptimizerShard(params, self.weights, device)

    @property
    def place(self) -> Place:
        return self.weights.place

    def move_to(self, place: Place) -> None:
        """No reduction may be in flight."""
        self.weights.reshard()
        self.weights.finish_update()
        self.gradient.move_to(place)
        self.weights.move_to(place)
        self.optimizer.follow_weights()

    def thaw(self) -> None:
        """Some of its parameters now learn."""
        self.spec = replace(self.spec, members=tuple(replace(each, is_trainable=True) for each in self.spec.members))
        self.gradient.spec = self.spec.common
        self.optimizer.add_slices()

    @property
    def has_views(self) -> bool:
        return any(param.has_views for param in self.params)

    @property
    def can_step_in_background(self) -> bool:
        """Not if a collective follows, or if the script may hold a view that it could use meanwhile."""
        return self.place == Place.HOST and self.weights.steps_all_it_stores and not self.has_views

    def publish_update(self, steps: Sequence[Callable[[], None]]) -> Wait:
        """Take these `steps` that the optimizer has left, and bring the stored weights of every rank up to date."""
        self.weights.forget_copies()

        def take_steps() -> None:
            for step in steps:
                step()
            self.optimizer.write_back()

        if not self.can_step_in_background:
            take_steps()
            return self.weights.all_gather_update()

        def update() -> None:
            take_steps()
            self.weights.refresh_cast()

        self.weights.finish_update = self.gradient.finish_update = self.weights.device.in_background(update)
        return no_wait
