"""Split, pack and write tokenized rows as Arrow files, with only a few batches in memory at a time."""

import random
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from colo_plugin.checkpoint.files import replacing

from .arguments import DataArguments
from .packing import pack
from .report import DataError
from .sources import SAMPLE
from .tokenizing import as_batch
from .totals import Totals

Batches = Iterator[pa.RecordBatch]
# Opening a file visits each of its batches, so they should be few.
_BATCH_BYTES = 1 << 23


def num_held_out(num_rows: int, args: DataArguments) -> int:
    count = args.eval_rows or max(1, min(32, num_rows // 10))
    if count >= num_rows:
        raise DataError(
            f"{args.data or SAMPLE}: holding out {count} of {num_rows} usable rows leaves none to train on. "
            "Add rows, lower --eval_rows, or pass --eval_data."
        )
    return count


def hold_out(batches: Batches, held: list[pa.RecordBatch], args: DataArguments, folder: Path) -> Batches:
    """Yield the training rows, and move the others to `held`. The draw needs their number, so they wait in a file."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        first = next(batches)
        num_rows = 0
        with pa.ipc.new_stream(spool, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
                num_rows += len(batch)
        # Files are often sorted, so their last rows are not typical. Every machine must draw alike.
        picks = np.array(random.Random(0).sample(range(num_rows), num_held_out(num_rows, args)))
        spool.seek(0)
        start = 0
        for batch in pa.ipc.open_stream(spool):
            is_held = np.isin(np.arange(start, start + len(batch)), picks)
            start += len(batch)
            if is_held.any():
                held.append(batch.filter(is_held))
                batch = batch.filter(~is_held)
            yield batch


def packed(batches: Iterable[pa.RecordBatch], args: DataArguments) -> Batches:
    documents = ((None, ids) for batch in batches for ids in batch["input_ids"].to_numpy(zero_copy_only=False))
    rows = (row for row, _, _ in pack(documents, args.max_length, args.isolate_documents))
    while some := list(islice(rows, 1 + _BATCH_BYTES // 64 // args.max_length)):
        yield as_batch(some)


def write_rows(path: Path, batches: Batches) -> Totals:
    """In the stream format, which `Dataset.from_file` maps into memory."""
    first = next(batches, None)
    if first is None:
        raise DataError(f"The {path.stem} split has only one token, which predicts nothing. Add text.")
    totals = Totals()
    with replacing(path) as file, pa.ipc.new_stream(file, first.schema) as writer:
        for batch in _merged(chain([first], batches)):
            writer.write_batch(batch)
            totals.add(batch)
    return totals


def _merged(batches: Iterable[pa.RecordBatch]) -> Batches:
    waiting: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        waiting.append(batch)
        size += batch.nbytes
        if size >= _BATCH_BYTES:
            yield pa.concat_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_batches(waiting)
