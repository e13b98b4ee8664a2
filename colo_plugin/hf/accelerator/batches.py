"""Gives every rank of a model replica the same batches, and gathers results from the replicas only."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from colo_plugin.comm.group import Group

logger = logging.getLogger("colo_plugin")


class SharedBatches:
    """The first rank's batch wins, since a collator or a dataset may draw at random."""

    def __init__(self, batches: Iterator[Any], replica: Group, device: torch.device | None) -> None:
        self.batches = batches
        self.replica = replica
        self.device = device

    def __iter__(self) -> SharedBatches:
        return self

    def __next__(self) -> Any:
        batch = next(self.batches)
        if self.replica.size == 1:
            return batch
        shared = self.replica.broadcast_object(
            None if self.replica.index else send_to_device(batch, "cpu"), "the next batch"
        )
        if self.replica.index == 0:
            return batch
        return send_to_device(shared, self.device) if self.device else shared


def share_batches(loader: Any, replica: Group) -> Any:
    if replica.size > 1 and not hasattr(loader, "colo_replica"):
        kind: Any = type(loader)
        vars(object)["__class__"].__set__(loader, _sharing(kind))  # accelerate's loaders hide the setter
        loader.colo_replica = replica
    return loader


@functools.cache
def _sharing(kind: Any) -> type:
    def iterate(self: Any) -> SharedBatches:
        return SharedBatches(kind.__iter__(self), self.colo_replica, self.device)

    return type(kind.__name__, (kind,), {"__iter__": iterate})


class CountedStream(IterableDataset[Any]):
    """Hides a stream's own shards, which may be unequal, so that all replicas take turns on one order of rows."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.num_rows = 0

    def __iter__(self) -> Iterator[Any]:
        self.num_rows = 0
        for row in self.stream:
            self.num_rows += 1
            yield row

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)


class SizedStream(CountedStream):
    def __len__(self) -> int:
        return len(self.stream)


def with_counted_stream(loader: DataLoader[Any]) -> DataLoader[Any]:
    kind = SizedStream if hasattr(loader.dataset, "__len__") else CountedStream
    twin = object.__new__(type(loader))
    if loader.num_workers > 1:
        logger.warning("[colo] A stream is read by one worker, since each further one would repeat some rows.")
    vars(twin).update(vars(loader), dataset=kind(loader.dataset), num_workers=min(loader.num_workers, 1))
    return twin


def rows_in_last_round(loader: Any) -> int:
    """How many rows of the last gathered batch are real, and not repeats that keep the replicas in step. 0 is all."""
    turns = loader.dataset
    stream = getattr(turns, "dataset", None)
    if not isinstance(stream, CountedStream):
        return max(loader.remainder, 0)
    if turns.drop_last:
        return 0
    # With a worker process the count is its own, so the stream is counted once more here.
    return (stream.num_rows or sum(1 for _ in stream)) % (loader.batch_size * turns.num_processes)


def gather_rows(data: Any, dp: Group) -> Any:
    def gather(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.detach())
        if dp.size == 1:
            return rows
        counts = dp.all_reduce_max([len(rows) * (index == dp.index) for index in range(dp.size)], "the rows to gather")
        everyone = rows.new_zeros(dp.size, max(counts), *rows.shape[1:])
        everyone[dp.index, : len(rows)] = rows
        (dp if tensor.is_cuda else dp.on_host()).all_gather(everyone.view(-1)).wait()
        return torch.cat([part[:count] for part, count in zip(everyone, counts, strict=True)])

    return recursively_apply(gather, data, error_on_other_type=True)


def pad_to_longest(data: Any, dp: Group, dim: int, value: int, at_start: bool) -> Any:
    def pad(tensor: torch.Tensor) -> torch.Tensor:
        if not -tensor.dim() <= dim < tensor.dim():
            return tensor
        shape = list(tensor.shape)
        shape[dim] = dp.all_reduce_max([shape[dim]], "the padded length")[0] - shape[dim]
        padding = tensor.new_full(shape, value)
        return torch.cat([padding, tensor] if at_start else [tensor, padding], dim) if shape[dim] else tensor

    return recursively_apply(pad, data, error_on_other_type=True)


def signature_of(batch: Any) -> Hashable:
    """What decides the shapes of a batch's activations."""
    items = sorted(batch.items()) if hasattr(batch, "items") else [("", batch)]
    shapes = tuple((key, getattr(leaf, "shape", None)) for key, value in items for leaf in tree_leaves(value))
    # Text that the loss function tokenizes, or an index into its own data, equals no other batch.
    return shapes if any(shape for _, shape in shapes) else object()
