"""Keeps buffers that change in training, such as running statistics, alike on all ranks.

Each comes from the pipeline stage that really updates it and, as under DDP, from the first replica. Most buffers are
constants, and are never sent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.engine.replicas import checksum
from colo_plugin.params.patches import Patches


@dataclass(eq=False)
class _Buffer:
    """A place in a module, whose tensor the module may replace."""

    module: nn.Module
    name: str
    pp_stage: int
    changes: bool = False  # as all ranks have agreed
    stamp: tuple[int, int] = field(init=False)
    checksum: int = field(init=False)

    def __post_init__(self) -> None:
        self.stamp = self.current_stamp()
        self.checksum = self.current_checksum()

    @property
    def tensor(self) -> torch.Tensor | None:
        return self.module._buffers.get(self.name)

    @property
    def is_saved(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set

    def current_stamp(self) -> tuple[int, int]:
        """It costs nothing, but misses edits through `.data` and those of some kernels."""
        tensor = self.tensor
        return id(tensor), 0 if tensor is None or tensor.is_inference() else tensor._version

    def current_checksum(self) -> int:
        return 0 if self.tensor is None else checksum(self.tensor)

    def has_changed(self) -> bool:
        """This waits for the device. An unsaved buffer that is replaced is a cache, which follows each rank's batch."""
        before, self.stamp = self.stamp, self.current_stamp()
        old, self.checksum = self.checksum, self.current_checksum()
        return old != self.checksum and (self.is_saved or before[0] == self.stamp[0])


class Buffers:
    """The buffers of all the job's models, in one order on every rank."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self.mesh = mesh
        self.follow_first_replica = True  # DDP's `broadcast_buffers`
        self.is_due = False  # the replicas' gradients were averaged since the last forward pass
        self._buffers: list[_Buffer] = []
        self._num_steps = 0

    def add(self, root: nn.Module, pp_stages: Mapping[str, int], patches: Patches) -> None:
        if self.mesh.batch.size == 1 and self.mesh.pp.size == 1:
            return
        for path, pp_stage in pp_stages.items():
            prefix, _, name = path.rpartition(".")
            self._buffers.append(_Buffer(root.get_submodule(prefix), name, pp_stage))
        own = set(root.modules())
        patches.on_undo(lambda: setattr(self, "_buffers", [each for each in self._buffers if each.module not in own]))

    def before_forward(self) -> None:
        """Of a training pass. Until then each replica keeps its own values, as DDP's do in an evaluation."""
        is_due, self.is_due = self.is_due, False
        if is_due and self.follow_first_replica:
            own = [each for each in self._buffers if each.changes and each.pp_stage == self.mesh.pp.index]
            self._broadcast(own, self.mesh.batch, 0, may_resize=False)

    def after_step(self) -> None:
        self._num_steps += 1
        self._find_changes()
        self._share_across_stages([each for each in self._buffers if each.changes])
        self.is_due = True

    def share_across_stages(self) -> None:
        """Before the model is saved. Every rank of a replica calls it."""
        self._share_across_stages([each for each in self._buffers if each.changes or each.is_saved])

    def _share_across_stages(self, buffers: Sequence[_Buffer]) -> None:
        for pp_stage in range(self.mesh.pp.size):
            own = [each for each in buffers if each.pp_stage == pp_stage]
            self._broadcast(own, self.mesh.pp, pp_stage, may_resize=True)

    def _find_changes(self) -> None:
        """Values are read after steps 1, 2, 4, 8 and so on, and when a saved buffer is seen to have been written."""
        is_thorough = self._num_steps.bit_count() == 1
        quiet = [each for each in self._buffers if not each.changes and (is_thorough or each.is_saved)]
        if not quiet:
            return
        own = {each for each in quiet if each.pp_stage == self.mesh.pp.index}
        looks = is_thorough or any(each.stamp != each.current_stamp() for each in own)
        flags = [looks and each in own and each.has_changed() for each in quiet]
        for each, flag in zip(quiet, self.mesh.world.all_reduce_max(flags, "which buffers change"), strict=True):
            each.changes = bool(flag)

    def _broadcast(self, buffers: Sequence[_Buffer], group: Group, source: int, may_resize: bool) -> None:
        """One message for each dtype."""
        if not buffers or group.size == 1:
            return
        mine = [None if each.tensor is None else (each.tensor.shape, each.tensor.dtype) for each in buffers]
        outlines = group.broadcast_object(mine, "the model's buffers", source)
        sent = [(each, *outline) for each, outline in zip(buffers, outlines, strict=True) if outline]
        for dtype in dict.fromkeys(dtype for _, _, dtype in sent):
            alike = [(each, shape) for each, shape, other in sent if other == dtype]
            sizes = [shape.numel() for _, shape in alike]
            flat = torch.empty(sum(sizes), dtype=dtype, device=self.mesh.device)
            parts = [(each, part.view(shape)) for (each, shape), part in zip(alike, flat.split(sizes), strict=True)]
            if group.index == source:
                for each, part in parts:
                    assert each.tensor is not None
                    part.copy_(each.tensor.detach())
            group.broadcast(flat, source)
            for each, part in parts if group.index != source else ():
                if each.tensor is not None and (each.tensor.shape, each.tensor.dtype) == (part.shape, dtype):
                    each.tensor.data.copy_(part)
                elif may_resize:
                    each.module._buffers[each.name] = part.clone()
