"""One replica reads a stream, with all of its loader's workers, and deals the batches out in turn.

A stream's own shards may be unequal, so they are not used. The replicas get the batches that one process would.
"""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from colo_plugin.comm.group import Group
from colo_plugin.comm.pickling import pickled

Hand = tuple[Any, int | None]  # a batch, and how many of its rows count if the stream ends with it. `None` is all.


def rows_if_short(batch: Any, batch_size: int | None) -> int | None:
    try:
        num_rows = find_batch_size(batch)
    except (TypeError, ValueError, IndexError):  # it holds no rows of a tensor
        return None
    return num_rows if num_rows < (batch_size or 0) else None


def rounds_of(loader: DataLoader[Any], num_replicas: int) -> Iterator[list[Hand]]:
    """A replica that has no batch in the last round repeats an early one, to stay in step."""
    batches, first = iter(loader), None
    while dealt := list(itertools.islice(batches, num_replicas)):
        first = dealt[0] if first is None else first
        if len(dealt) < num_replicas and loader.drop_last:
            return
        hands: list[Hand] = [(batch, None) for batch in dealt[:-1]]
        hands.append((dealt[-1], rows_if_short(dealt[-1], loader.batch_size)))
        yield hands + [(first, 0)] * (num_replicas - len(dealt))


class WholeBatches(IterableDataset[Any]):
    """Yields each of this replica's batches once for each row that all the replicas get in that round.

    So accelerate shares out, counts and skips its items as it would the rows, also in a loader that it rebuilds.
    """

    def __init__(self, loader: DataLoader[Any], replicas: Group) -> None:
        self.loader = loader
        self.replicas = replicas

    def batches(self) -> Iterator[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches():
            yield from [batch] * ((self.loader.batch_size or 1) * self.replicas.size)


class DealtStream(WholeBatches):
    rows_that_count: int | None = None

    def batches(self) -> Iterator[Any]:
        replicas = self.replicas
        rounds = rounds_of(self.loader, replicas.size) if replicas.index == 0 else iter(())
        packed = (list(map(pickled, hands)) for hands in rounds)
        while hand := replicas.scatter_object(next(packed, None), "a stream's next batches"):
            batch, self.rows_that_count = pickle.loads(hand)
            yield batch

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(epoch)


class SizedDealtStream(DealtStream):
    def __len__(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]


def dealt(loader: DataLoader[Any], replicas: Group) -> DealtStream:
    return (SizedDealtStream if hasattr(loader.dataset, "__len__") else DealtStream)(loader, replicas)


def loader_for_replicas(
    loader: DataLoader[Any],
    replicas: Group,
    splits_batches: bool,
    wrap: Callable[[DataLoader[Any], Group], WholeBatches],
) -> DataLoader[Any]:
    """The loader to prepare in the place of a stream's."""
    reader = loader
    if splits_batches and loader.batch_size:
        size = max(loader.batch_size // replicas.size, 1)
        reader = object.__new__(type(loader))
        sampler = BatchSampler(loader.sampler, size, loader.drop_last)
        vars(reader).update(vars(loader), batch_size=size, batch_sampler=sampler)
    return DataLoader(
        wrap(reader, replicas),
        loader.batch_size or 1,
        collate_fn=operator.itemgetter(0),
        pin_memory=loader.pin_memory,
        drop_last=loader.drop_last,
        generator=torch.Generator(),  # or it would draw a seed from the script's random numbers
    )


def is_dealt(loader: Any) -> bool:
    shard = getattr(loader, "dataset", None)
    return isinstance(getattr(shard, "dataset", None), DealtStream)


def rows_that_count(loader: Any) -> int | None:
    """Of this replica's last batch of a prepared stream. `None` is all."""
    if is_dealt(loader):
        return loader.dataset.dataset.rows_that_count
    return getattr(loader, "colo_rows_that_count", None)
