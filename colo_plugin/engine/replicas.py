"""Starts every rank from the first rank's values, as DDP does."""

from __future__ import annotations

import zlib

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.on_disk import sample_checksum


def checksum(tensor: torch.Tensor) -> int:
    if isinstance(tensor, Deferred):  # still as the file has it
        return sample_checksum(tensor)
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def make_replicas_equal(model: nn.Module, world: Group) -> None:
    """Only what differs is sent: usually a new head or adapters, made under different seeds."""
    named = [*model.named_parameters(), *model.named_buffers()]
    empty = [name for name, tensor in named if tensor.is_meta]
    refuse([f"{name} has no values. Load the model without a device_map or the meta device." for name in empty[:1]])
    if world.size == 1:
        return
    outline = zlib.crc32(repr([(name, t.shape, t.dtype, t.requires_grad) for name, t in named]).encode())
    if len(set(world.all_gather_object(outline, "the model's outline"))) > 1:
        refuse(["The ranks built different models. Give all the same parameters, dtypes and frozen weights."])
    sums = [checksum(tensor) for _, tensor in named]
    extremes = world.all_reduce_max([*sums, *(-value for value in sums)], "the initial weights")
    for (_, tensor), highest, lowest in zip(named, extremes, extremes[len(named) :], strict=False):
        if highest != -lowest:
            tensor.data.copy_(world.on_host().broadcast(tensor.data.cpu().contiguous()))
