"""Tokenize a source on all of the machine's cores, and give its rows in the order in which they were read."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from datasets.utils import tqdm

from colo_plugin.memory.host import num_usable_cores

from .arguments import DataArguments
from .encoder import Encoder
from .examples import read_examples
from .report import DataError, Report
from .rows import Kind, encode_rows
from .shapes import Example
from .sources import Source

_IDS = pa.list_(pa.int32())
_BATCH_ROWS = 1024
_BATCH_SIZE = 1 << 20
_BATCHES_WITHOUT_WORKERS = 4  # starting them would take longer
_SECONDS_WITHOUT_A_BAR = 2


@dataclass
class _Encoded:
    rows: pa.RecordBatch | None
    where: str  # of its first row
    report: Report


_Encode = Callable[[list[Example]], _Encoded]
_encode_in_worker: _Encode


def tokenize(
    source: Source, args: DataArguments, encoder: Encoder, report: Report, kind: Kind
) -> Iterator[pa.RecordBatch]:
    """Raises if no row is usable."""
    examples = chain.from_iterable(
        read_examples(shard.read(report), args, report, kind == "preferences") for shard in source.shards
    )
    schema = None
    with tqdm(desc=f"Tokenizing {source.name}", unit=" rows", unit_scale=True, delay=_SECONDS_WITHOUT_A_BAR) as bar:
        for encoded in _in_parallel(partial(_encode, encoder, kind), batches_of(examples)):
            report.merge(encoded.report.counts, encoded.report.first)
            if encoded.rows is None:
                continue
            schema = schema or encoded.rows.schema
            if encoded.rows.schema != schema:
                raise _mixed(encoded.where)
            bar.update(len(encoded.rows))
            yield encoded.rows
    if schema is None:
        raise no_usable_rows(source, report)


def no_usable_rows(source: Source, report: Report) -> DataError:
    causes = "; ".join(report.lines()) or "it is empty or has only a header"
    return DataError(f"{source.name}: no usable rows ({causes}). Add or repair rows.")


def batches_of(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        size += example.size
        if len(batch) == _BATCH_ROWS or size > _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def as_batch(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    types = {name: _IDS if name.endswith(("ids", "labels")) else None for name in rows[0]}
    return pa.record_batch({name: pa.array([row[name] for row in rows], types[name]) for name in types})


def _encode(encoder: Encoder, kind: Kind, batch: list[Example]) -> _Encoded:
    report = Report()
    placed = list(encode_rows(batch, encoder, report, kind))
    if not placed:
        return _Encoded(None, "", report)
    first_place, first = placed[0]
    for where, row in placed:
        if type(row.get("prompt")) is not type(first.get("prompt")):
            raise _mixed(where)
    return _Encoded(as_batch([row for _, row in placed]), first_place, report)


def _mixed(where: str) -> DataError:
    return DataError(f"{where}: text rows and conversations are mixed. Pass --as_chat.")


def _in_parallel(encode: _Encode, batches: Iterator[list[Example]]) -> Iterator[_Encoded]:
    """Unlike `Dataset.map`, it needs no copy of the text on disk first."""
    num_workers = num_usable_cores()  # the other ranks wait meanwhile
    can_fork = num_workers > 1 and not multiprocessing.current_process().daemon
    yield from map(encode, islice(batches, _BATCHES_WITHOUT_WORKERS if can_fork else None))
    if not can_fork:
        return
    # A spawned worker would run the user's script again.
    pool = ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork"), _start_worker, (encode,))
    running: deque[Future[_Encoded]] = deque()
    try:
        for batch in batches:
            running.append(pool.submit(_work, batch))
            if len(running) > 2 * num_workers:  # or reading would run ahead, and fill the memory
                yield running.popleft().result()
        for future in running:
            yield future.result()
    except BrokenProcessPool as error:
        raise DataError(
            "A tokenizing process was killed, probably for lack of memory. Give the job fewer cores, as with taskset."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def keep_tokenizer_on_one_thread() -> None:
    """For a forked process, which would wait for ever for its parent's threads."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _start_worker(encode: _Encode) -> None:
    global _encode_in_worker
    _encode_in_worker = encode
    keep_tokenizer_on_one_thread()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker has inherited the cache's lock, so it would block every later run if its parent were killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(batch: list[Example]) -> _Encoded:
    return _encode_in_worker(batch)
