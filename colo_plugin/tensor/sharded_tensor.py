"""Flat, padded, equal shards: the storage of a ZeRO chunk."""

from __future__ import annotations

from typing import Any

import torch

from colo_plugin.comm.group import Group


class ShardedTensor:
    """A tensor that is either whole on every rank of a group, or cut into one flat shard a rank."""

    def __init__(self, tensor: torch.Tensor, process_group: Any = None) -> None:
        self.group = Group.of(process_group)
        self.whole_shape, self.is_sharded = tensor.shape, False
        self._payload = tensor.detach()

    @classmethod
    def from_shard(cls, shard: torch.Tensor, process_group: Any = None) -> ShardedTensor:
        """Start from this rank's flat shard, so that the whole never has to exist."""
        tensor = cls(shard, process_group)
        tensor.whole_shape, tensor.is_sharded = torch.Size([shard.numel() * tensor.group.size]), True
        return tensor

    @property
    def payload(self) -> torch.Tensor:
        return self._payload

    @payload.setter
    def payload(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(f"The payload has shape {tuple(self.shape)}, not {tuple(value.shape)}.")
        self._payload.copy_(value.detach())

    @property
    def dtype(self) -> torch.dtype:
        return self._payload.dtype

    @property
    def shape(self) -> torch.Size:
        return self._payload.shape

    def shard(self) -> None:
        """Keep this rank's shard and free the rest."""
        if not self.is_sharded:
            length = -(-self._payload.numel() // self.group.size)
            mine = self._payload.flatten()[self.group.index * length :][:length]
            self._payload, self.is_sharded = mine.new_zeros(length), True
            self._payload[: len(mine)] = mine

    def gather(self) -> None:
        """Become whole again. Every rank of the group calls it."""
        if self.is_sharded:
            flat = self._payload.new_empty(self._payload.numel() * self.group.size)
            self.group.own_part(flat).copy_(self._payload)
            self.group.all_gather(flat).wait()
            self._payload, self.is_sharded = flat[: self.whole_shape.numel()].view(self.whole_shape), False
