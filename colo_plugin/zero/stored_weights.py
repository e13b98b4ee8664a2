"""This rank's share of the weights, as a checkpoint or a script reads and writes it between passes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch

from colo_plugin.comm.group import world_rank
from colo_plugin.memory.device import Device
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.layout import cut_block
from colo_plugin.tensor.on_disk import cheapest_view
from colo_plugin.zero.chunk import Chunk


class StoredWeights:
    """A view of the store's chunks, which follows them as models are added."""

    def __init__(self, device: Device, chunks: Sequence[Chunk], chunk_of: Mapping[ManagedParam, Chunk]) -> None:
        self.device = device
        self.lent: set[ManagedParam] = set()  # the script's parameter is a whole copy, which it may edit
        self._chunks = chunks
        self._chunk_of = chunk_of

    def read(self, param: ManagedParam) -> tuple[int, int, torch.Tensor]:
        if param in self.lent:
            self.take_in(param, param.public)
        return self._stored(param)

    def _stored(self, param: ManagedParam) -> tuple[int, int, torch.Tensor]:
        if param.displaced is not None:
            return 0, param.displaced.numel(), param.displaced.view(-1)
        weights = self._chunk_of[param].weights
        weights.finish_update()
        overlap = weights.overlap(param.spec.name)
        return overlap.start, overlap.stop, weights.stored[overlap.within]

    def load(self, param: ManagedParam, whole: torch.Tensor) -> None:
        """Take this rank's share of a whole value. Call `refresh` once all are in."""
        if param in self.lent:
            param.public.detach().copy_(cheapest_view(whole))
        self._copy_in(param, whole)

    def _copy_in(self, param: ManagedParam, whole: torch.Tensor) -> None:
        start, stop, target = self._stored(param)
        if start < stop:
            block = cut_block(cheapest_view(whole, param.own_experts), param.tp_layout.block(world_rank()))
            target.copy_(block.reshape(-1)[start:stop])

    def take_in(self, param: ManagedParam, whole: torch.Tensor) -> None:
        """Take this rank's share of a value that the script has set."""
        if not param.is_sharded:
            param.displace(whole.detach().to(param.context.device).contiguous())
        elif param.storage is not None:
            param.expose()
            param.storage.before_write(param)
            with self.device.on_host():
                self._copy_in(param, whole)

    def take_in_lent(self) -> None:
        for param in self.lent:
            self.take_in(param, param.public)

    def take_edits(self) -> None:
        """Bring the chunks and the master weights up to date with what the script has assigned or edited."""
        self.device.finish_background()
        self.take_in_lent()
        displaced = {param: chunk for param, chunk in self._chunk_of.items() if param.displaced is not None}
        for param, chunk in displaced.items():
            assert param.displaced is not None
            is_in_a_chunk = id(param.displaced.untyped_storage()) in self.device.entries
            if is_in_a_chunk and param.displaced.data_ptr() != chunk.weights.read(param.spec.name).data_ptr():
                param.displaced = param.displaced.clone()  # another weight's values, which may be replaced below
        for param, chunk in displaced.items():
            _settle(param, chunk.weights.read(param.spec.name))
        for chunk in self._chunks:
            chunk.optimizer.take_edits()

    def refresh(self, params: Collection[ManagedParam]) -> None:
        """These were changed from outside, so their copies and master weights are stale."""
        for param in params:
            param.cast = None
        for chunk in {self._chunk_of[param] for param in params if param in self._chunk_of}:
            chunk.weights.forget_copies()
            chunk.optimizer.reset_master()


def _settle(param: ManagedParam, stored: torch.Tensor) -> None:
    """Move assigned values into the chunk. What the script got from `.data` earlier keeps the values that it had."""
    assert param.displaced is not None
    if param.displaced.data_ptr() != stored.data_ptr():
        for reference in param.aliases:
            if (alias := reference()) is not None and alias.data_ptr() == stored.data_ptr():
                alias.data = alias.clone()
        stored.copy_(param.displaced)
        param.point_at(stored)
    param.displaced = None
