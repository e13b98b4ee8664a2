"""Pack a corpus while it is read, so that it need fit neither in memory nor in a cache."""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from datasets import DatasetInfo
from torch.utils.data import IterableDataset, get_worker_info

from .arguments import DataArguments
from .encoder import Encoder
from .examples import read_examples
from .packing import pack
from .report import DataError, Report
from .rows import encode_rows
from .shapes import Example
from .shares import Piece, cut, epoch_shares
from .sources import Source
from .storing import num_held_out
from .tokenizing import keep_tokenizer_on_one_thread, no_usable_rows

logger = logging.getLogger("colo_plugin")
Row = dict[str, list[int]]
_EPOCHS_WITHOUT_A_ROW = 3
# A stream can go on at the same token although these have changed.
_FREE_OPTIONS = ("data", "eval_data", "max_length", "dry_run", "data_cache", "isolate_documents", "max_record_chars")


@dataclass(frozen=True)
class Cursor:
    """Where a reader's next row starts: at a token of a document of one piece of its share of an epoch."""

    epoch: int
    piece: int = 0
    document: int = 0
    token: int = 0

    def rest_of(self, share: Sequence[Piece]) -> list[Piece]:
        rest = list(share[self.piece :])
        if rest and (self.document, self.token) > (rest[0].document, rest[0].token):
            rest[0] = replace(rest[0], document=self.document, token=self.token)
        return rest


class PackedStream(IterableDataset[Row]):
    """Iterating it gives one epoch, which a data loader's workers divide. Under the plugin, the replicas do too."""

    def __init__(self, source: Source, args: DataArguments, encoder: Encoder, num_skipped: Mapping[int, int]) -> None:
        self.source = source
        self.args = args
        self.encoder = encoder
        self.num_skipped = num_skipped  # by shard: the documents at its start that are held out
        self.sizes = [shard.size for shard in source.shards]
        self.info = DatasetInfo()
        self.colo_row_length = args.max_length  # for the planner
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Row]:
        worker = get_worker_info()
        shares = epoch_shares(self.sizes, self.epoch, worker.num_workers if worker else 1)
        report = _Aloud()
        row = None
        for row, _ in self.read(shares[worker.id if worker else 0], self.epoch, report):
            yield row
        if row is None and worker is None:
            raise no_usable_rows(self.source, report)

    def colo_readers(self, num_readers: int, saved: Mapping[str, Any] | None = None) -> Readers:
        """The plugin shards any stream that has this method through it."""
        return Readers(self, num_readers, saved)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of what gives each document its number."""
        options = {name: value for name, value in asdict(self.args).items() if name not in _FREE_OPTIONS}
        defaults = asdict(DataArguments())
        given = sorted((name, value) for name, value in options.items() if value != defaults[name])
        shards = [(shard.name, shard.size) for shard in self.source.shards]
        return hashlib.sha256(repr([shards, given, sorted(self.num_skipped.items())]).encode()).hexdigest()

    def read(self, share: Sequence[Piece], epoch: int, report: Report, first: int = 0) -> Iterator[tuple[Row, Cursor]]:
        """Each row, and where the next one starts. `first` is the place of `share[0]` in the reader's whole share."""
        if get_worker_info():
            keep_tokenizer_on_one_thread()
        documents = (
            (Cursor(epoch, index, number, token), ids)
            for index, piece in enumerate(share, first)
            for number, token, ids in self._documents(piece, report)
        )
        for row, start, num_used in pack(documents, self.args.max_length, self.args.isolate_documents):
            yield {name: ids.tolist() for name, ids in row.items()}, replace(start, token=start.token + num_used)

    def _documents(self, piece: Piece, report: Report) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each one's number, its first unread token, and its ids from there. Others' documents are only parsed."""
        num_skipped = self.num_skipped.get(piece.shard, 0)
        for number, example in enumerate(_examples(self.source, piece.shard, self.args, report)):
            if number >= num_skipped and piece.holds(number):
                token = piece.token if number == piece.document else 0
                for _, row in encode_rows([example], self.encoder, report, "packed"):
                    yield number, token, np.array(row["input_ids"][token:], np.int32)


class Readers:
    """Divides a stream among readers, each of which goes on from epoch to epoch at its own pace.

    `saved` is an earlier `state`. With as many readers as then, each gives the very rows that it would have given.
    Otherwise they divide what was left of the epoch, and pack it anew.
    """

    def __init__(self, stream: PackedStream, num_readers: int, saved: Mapping[str, Any] | None) -> None:
        self.stream = stream
        self.num_readers = num_readers
        self.epochs = [0] * num_readers  # in which each reader starts
        self.shares = epoch_shares(stream.sizes, 0, num_readers)  # of that epoch
        if saved is None:
            return
        if saved["fingerprint"] != stream.fingerprint:
            raise DataError(
                f"{stream.source.name} has other files, or is read with other options, than when it was saved"
            )
        self.epochs = [reader["epoch"] for reader in saved["readers"]]
        self.shares = [[Piece(*piece) for piece in reader["pieces"]] for reader in saved["readers"]]
        if len(self.shares) != num_readers:
            epoch = min(self.epochs)
            left = [
                piece for own, share in zip(self.epochs, self.shares, strict=True) if own == epoch for piece in share
            ]
            self.epochs = [epoch] * num_readers
            self.shares = cut(left, stream.sizes, num_readers)

    def _share(self, reader: int, epoch: int) -> list[Piece]:
        if epoch == self.epochs[reader]:
            return self.shares[reader]
        return epoch_shares(self.stream.sizes, epoch, self.num_readers)[reader]

    def start(self, reader: int, epoch: int | None = None) -> Cursor:
        return Cursor(self.epochs[reader] if epoch is None else epoch)

    def rows(self, reader: int, cursor: Cursor) -> Iterator[tuple[Row, Cursor]]:
        """They never end, since all the replicas must take the same steps."""
        report = _Aloud()
        last_with_rows = cursor.epoch
        while cursor.epoch - last_with_rows <= _EPOCHS_WITHOUT_A_ROW:
            rest = cursor.rest_of(self._share(reader, cursor.epoch))
            for item in self.stream.read(rest, cursor.epoch, report, cursor.piece):
                last_with_rows = cursor.epoch
                yield item
            cursor = Cursor(cursor.epoch + 1)
            report.add("epochs finished", f"reader {reader + 1} of {self.num_readers}")
        raise DataError(
            f"{self.stream.source.name} has too few usable documents for {self.num_readers} readers (replicas x "
            "workers). Use fewer workers, or remove --streaming."
        )

    def state(self, cursors: Sequence[Cursor]) -> dict[str, Any]:
        """Plain data, from every reader's cursor."""
        readers = [
            {"epoch": cursor.epoch, "pieces": list(map(astuple, cursor.rest_of(self._share(reader, cursor.epoch))))}
            for reader, cursor in enumerate(cursors)
        ]
        return {"fingerprint": self.stream.fingerprint, "readers": readers}


def hold_out_head(
    source: Source, args: DataArguments, encoder: Encoder, report: Report
) -> tuple[list[dict[str, Any]], dict[int, int]]:
    """The corpus's first documents, and how many examples they take from the start of each shard."""
    documents = (
        (shard, number, row)
        for shard in range(len(source.shards))
        for number, example in enumerate(_examples(source, shard, args, report))
        for _, row in encode_rows([example], encoder, report, "packed")
    )
    head = list(islice(documents, args.eval_rows + 1 if args.eval_rows else 320))
    if not head:
        raise no_usable_rows(source, report)
    del report.counts["documents packed"]  # it would read as the size of the corpus
    held = head[: num_held_out(len(head), args)]
    return [row for _, _, row in held], {shard: number + 1 for shard, number, _ in held}


def _examples(source: Source, shard: int, args: DataArguments, report: Report) -> Iterator[Example]:
    return read_examples(source.shards[shard].read(report), args, report, False)


class _Aloud(Report):
    """A stream has no summary, so it logs the first case of each event, the tenth, the hundredth and so on."""

    def add(self, event: str, where: str, count: int = 1) -> None:
        super().add(event, where, count)
        total = self.counts[event]
        if event != "documents packed" and str(total).rstrip("0") == "1":
            logger.warning(f"[colo] Streaming: {event}: {total:,} so far in this reader (last: {where})")
