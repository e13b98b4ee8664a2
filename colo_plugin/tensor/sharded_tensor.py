"""Flat, padded, equal shards: the storage of a ZeRO chunk."""

from __future__ import annotations

from typing import Any

import torch

from colo_plugin.comm.group import Group, Pending


class ShardedTensor:
    """A tensor that is either whole on every rank of a group, or cut into one flat shard a rank."""

    def __init__(self, tensor: torch.Tensor, process_group: Any = None) -> None:
        self.group = Group.of(process_group)
        self.whole_shape = tensor.shape
        self.is_sharded = False
        self._payload = tensor.detach()
        self._kept_shard: torch.Tensor | None = None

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
        if self.is_sharded:
            return
        shard = self._kept_shard
        if shard is None:
            length = -(-self._payload.numel() // self.group.size)
            mine = self._payload.flatten()[self.group.index * length :][:length]
            shard = mine.new_zeros(length)
            shard[: len(mine)] = mine
        self._payload = shard
        self._kept_shard = None
        self.is_sharded = True

    def gather(self, out: torch.Tensor | None = None, async_op: bool = False) -> Pending | None:
        """Become whole again. Every rank of the group calls it. With `async_op`, wait for the result before use.

        `out` is a flat buffer, on any device, that already has this rank's shard in place. The whole is then a copy
        to read from: the shard stays where it is, and `shard()` goes back to it.
        """
        if not self.is_sharded:
            return None
        if out is None:
            out = self._payload.new_empty(self._payload.numel() * self.group.size)
            self.group.local_shard(out).copy_(self._payload)
        else:
            self._kept_shard = self._payload
        pending = self.group.all_gather(out)
        self._payload = out[: self.whole_shape.numel()].view(self.whole_shape)
        self.is_sharded = False
        if async_op:
            return pending
        pending.wait()
        return None
