"""Streams that can divide themselves, so that each worker of each replica reads only its own shards.

Such a stream has `colo_readers`, as `colo_plugin.data`'s does. One replica reads any other stream for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from colo_plugin.comm.group import Group
from colo_plugin.hf.accelerator.streams import WholeBatches


def can_shard(loader: DataLoader[Any]) -> bool:
    return hasattr(loader.dataset, "colo_readers") and loader.batch_size is not None


class _Rows(IterableDataset[Any]):
    """Yields each row with its reader's number and cursor. Worker 0 is asked first, so it gets `readers[0]`."""

    def __init__(self, division: Any, readers: list[tuple[int, Any]]) -> None:
        self.division = division
        self.readers = readers

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        reader, start = self.readers[worker.id if worker else 0]
        return ((row, reader, cursor) for row, cursor in self.division.rows(reader, start))


def _collate(collate: Callable[[list[Any]], Any], items: list[Any]) -> tuple[Any, int, Any]:
    _, reader, cursor = items[-1]
    return collate([row for row, _, _ in items]), reader, cursor


class ShardedStream(WholeBatches):
    """Owns this replica's place in the stream: the cursors after the last batch that the loop has been given.

    An `is_endless` stream goes on from epoch to epoch. Otherwise a pass ends once every reader has finished its share,
    and readers that finish early fill the time from the next epoch.
    """

    def __init__(self, loader: DataLoader[Any], replicas: Group, is_endless: bool) -> None:
        super().__init__(loader, replicas)
        self.is_endless = is_endless
        self.num_workers = max(loader.num_workers, 1)
        self.restore(None)

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        num_readers = self.num_workers * self.replicas.size
        self.division = self.loader.dataset.colo_readers(num_readers, saved)  # type: ignore[attr-defined]
        first = self.num_workers * self.replicas.index
        self.cursors = {reader: self.division.start(reader) for reader in range(first, first + self.num_workers)}
        self.next_worker = saved["next_worker"] % self.num_workers if saved else 0

    def state(self) -> dict[str, Any]:
        """Every rank calls it."""
        everyone = self.replicas.all_gather_object(list(self.cursors.values()), "the places in the stream")
        return self.division.state([cursor for own in everyone for cursor in own]) | {"next_worker": self.next_worker}

    def set_epoch(self, epoch: int) -> None:
        if not self.is_endless:
            self.cursors = {reader: self.division.start(reader, epoch) for reader in self.cursors}
            self.next_worker = 0

    def batches(self) -> Iterator[Any]:
        first_epoch = min(cursor.epoch for cursor in self.cursors.values())
        unfinished = set(self.cursors)
        previous = None
        for batch, reader, cursor in self._reader_loader():
            # accelerate reads one batch ahead, so the loop gets the previous one only now.
            if previous:
                self._advance(*previous)
            previous = reader, cursor
            yield batch
            if cursor.epoch > first_epoch:
                unfinished.discard(reader)
            if not self.is_endless and not self.replicas.any(bool(unfinished), "the end of a stream"):
                return

    def _advance(self, reader: int, cursor: Any) -> None:
        self.cursors[reader] = cursor
        self.next_worker = (reader + 1) % self.num_workers

    def _reader_loader(self) -> DataLoader[Any]:
        readers = list(self.cursors.items())
        loader = self.loader
        return DataLoader(
            _Rows(self.division, readers[self.next_worker :] + readers[: self.next_worker]),
            loader.batch_size,
            num_workers=loader.num_workers,
            collate_fn=functools.partial(_collate, loader.collate_fn),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
            generator=loader.generator,
        )


def sharded_stream_of(prepared: Any) -> ShardedStream | None:
    dataset = getattr(prepared, "dataset", None)
    inner = getattr(dataset, "dataset", dataset)  # accelerate wraps it only for several replicas
    return inner if isinstance(inner, ShardedStream) else None
