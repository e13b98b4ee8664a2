"""Gives every rank of a model replica the same batches, and gathers results from the replicas only."""

from __future__ import annotations

import functools
import itertools
import pickle
import random
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from colo_plugin.comm.group import Group
from colo_plugin.comm.pickling import pickled
from colo_plugin.hf.accelerator.data_check import check_first_batch, digest_of, stream_of
from colo_plugin.hf.accelerator.streams import rows_if_short
from colo_plugin.params.rng import RngFork


class SharedBatches:
    """The first rank's batch wins, since a collator or a dataset may draw at random.

    With a `stream`, the first batch also shows whether the ranks read different rows from it.
    """

    def __init__(self, batches: Iterator[Any], replica: Group, device: torch.device | None, stream: Any = None) -> None:
        self.batches = batches
        self.replica = replica
        self.device = device
        self.stream = stream
        self.ready: deque[Any] = deque()

    def __iter__(self) -> SharedBatches:
        return self

    def __next__(self) -> Any:
        if not self.ready:
            self.ready.extend(self._share([next(self.batches)]))
        return self.ready.popleft()

    def read_ahead(self, num_batches: int) -> None:
        """The caller is about to take this many, so they travel as one message."""
        if batches := list(itertools.islice(self.batches, num_batches)):
            self.ready.extend(self._share(batches))

    def _share(self, own: list[Any]) -> list[Any]:
        if self.replica.size == 1:
            return own
        packed = self.replica.broadcast_object(b"" if self.replica.index else pickled(own), "the next batch")
        shared = pickle.loads(packed) if self.replica.index else own
        if self.stream is not None:
            stream, self.stream = self.stream, None
            check_first_batch(stream, digest_of(own[0]) == digest_of(shared[0]), self.replica)
        if self.replica.index == 0:
            return own
        return [send_to_device(batch, self.device) for batch in shared] if self.device else shared


def share_batches(loader: Any, replica: Group) -> Any:
    if (replica.size > 1 or isinstance(loader.dataset, IterableDataset)) and not hasattr(loader, "colo_replica"):
        kind: Any = type(loader)
        vars(object)["__class__"].__set__(loader, _sharing(kind))  # accelerate's loaders hide the setter
        loader.colo_replica = replica
    return loader


@functools.cache
def _sharing(kind: Any) -> type:
    def noting_the_last(self: Any) -> Iterator[Any]:
        for batch in kind.__iter__(self):
            if self.end_of_dataloader:
                self.colo_rows_that_count = rows_if_short(batch, self.batch_size)
            yield batch

    def iterate(self: Any) -> SharedBatches:
        stream = stream_of(self) if hasattr(self, "colo_source") else None
        own = kind.__iter__(self) if stream is None else noting_the_last(self)
        return SharedBatches(own, self.colo_replica, self.device, stream)

    return type(kind.__name__, (kind,), {"__iter__": iterate})


def share_random_state(replica: Group, device: torch.device) -> None:
    """A script may seed by rank, as `set_seed(device_specific=True)` does, and then draw noise for a shared batch."""
    if replica.size == 1:
        return
    generators = RngFork(device).generators
    mine = random.getstate(), np.random.get_state(), [generator.get_state() for generator in generators]
    of_python, of_numpy, of_torch = replica.broadcast_object(mine, "the random state")
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    for generator, state in zip(generators, of_torch, strict=True):
        generator.set_state(state)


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


def gather_equal_rows(tensor: torch.Tensor, dp: Group) -> torch.Tensor:
    """For a tensor on the compute device that has one shape on all the replicas."""
    everyone = torch.cat([torch.atleast_1d(tensor)] * dp.size)
    dp.all_gather(everyone.view(-1)).wait()
    return everyone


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
