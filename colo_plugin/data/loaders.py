"""Read, tokenize and split data for each kind of training."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from .arguments import DataArguments
from .encoder import IGNORED, Encoder
from .examples import Example, read_examples
from .report import DataError, Report
from .rows import Kind, encode_rows
from .sample import sample_records
from .sources import read_source
from .splits import Splits

_IDS = pa.list_(pa.int32())
_BATCH_ROWS, _BATCH_CHARS = 1024, 1 << 20


def load_supervised(args: DataArguments, tokenizer: Any) -> Splits:
    """Rows of `input_ids` and `labels` that train on answers only, or on all of a plain text."""
    return _load(args, tokenizer, "supervised")


def load_packed(args: DataArguments, tokenizer: Any) -> Splits:
    """Documents joined by the end token and cut into rows of `max_length`, every token trained."""
    return _load(args, tokenizer, "packed")


def load_preferences(args: DataArguments, tokenizer: Any) -> Splits:
    """Rows of `prompt`, `chosen` and `rejected` for TRL's `DPOTrainer`."""
    return _load(args, tokenizer, "preferences")


def _load(args: DataArguments, tokenizer: Any, kind: Kind) -> Splits:
    encoder, report = Encoder(tokenizer, args.max_length), Report()
    train = _table(args.data, args, encoder, report, kind, held_out=False)
    if args.eval_data:
        held = _table(args.eval_data, args, encoder, report, kind, held_out=True)
    else:
        train, held = _hold_out(train, args)
    prompts = [_prompt(row["input_ids"], row["labels"]) for row in held.slice(0, 3).to_pylist()]
    if kind == "packed":
        train, held = _pack(train, args.max_length), _pack(held, args.max_length)
    return Splits(train, held, prompts, report, tokenizer)


def _table(
    source: str | None, args: DataArguments, encoder: Encoder, report: Report, kind: Kind, held_out: bool
) -> pa.Table:
    preferences = kind == "preferences"
    files = read_source(source, args, report, held_out) if source else [sample_records(preferences)]
    examples = (example for records in files for example in read_examples(records, args, report, preferences))
    parts, forms = [], set()
    for batch in _batches(examples):
        rows = []
        for where, row in encode_rows(batch, encoder, report, kind):
            if preferences:
                forms.add(type(row["prompt"]))
                if len(forms) > 1:
                    raise DataError(f"{where}: text rows and conversations are mixed. Pass --as_chat.")
            rows.append(row)
        if rows:
            types = {name: _IDS if name.endswith(("ids", "labels")) else None for name in rows[0]}
            parts.append(pa.table({name: pa.array([row[name] for row in rows], types[name]) for name in types}))
    if not parts:
        causes = "; ".join(report.lines()) or "it is empty or has only a header"
        raise DataError(f"{source or 'the model-written sample'}: no usable rows ({causes}). Add or repair rows.")
    return pa.concat_tables(parts)


def _batches(examples: Iterator[Example]) -> Iterator[list[Example]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        size += len(example.prompt) + sum(map(len, example.answers))  # conversations are tokenized one by one
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _hold_out(table: pa.Table, args: DataArguments) -> tuple[pa.Table, pa.Table]:
    count = args.eval_rows or max(1, min(32, len(table) // 10))
    if count >= len(table):
        raise DataError(
            f"{args.data or 'the model-written sample'}: holding out {count} of {len(table)} usable rows leaves none "
            "to train on. Add rows, lower --eval_rows, or pass --eval_data."
        )
    # Files are often sorted, so their last rows are not typical. Every rank must draw alike.
    picks = sorted(random.Random(0).sample(range(len(table)), count))
    # Slices share the table's memory.
    kept = [table.slice(a + 1, b - a - 1) for a, b in zip([-1, *picks], [*picks, len(table)], strict=True) if b > a + 1]
    return pa.concat_tables(kept), pa.concat_tables(table.slice(pick, 1) for pick in picks)


def _prompt(ids: list[int], labels: list[int]) -> list[int]:
    """What precedes the first answer, or the opening of a plain text."""
    first = next((index for index, label in enumerate(labels) if label != IGNORED), len(ids))
    return ids[: first if first > 1 else max(1, min(16, len(ids) // 2))]


def _pack(table: pa.Table, length: int) -> pa.Table:
    ids = np.concatenate([chunk.flatten().to_numpy() for chunk in table["input_ids"].chunks])
    if len(ids) % length == 1 and len(ids) > 1:
        ids = ids[:-1]  # a row of one token predicts nothing
    # Arrow's list offsets have 32 bits, so a large corpus needs several chunks.
    pieces = np.split(ids, range(length * _BATCH_ROWS, len(ids), length * _BATCH_ROWS))
    rows = pa.chunked_array([pa.ListArray.from_arrays([*range(0, len(p), length), len(p)], p) for p in pieces])
    return pa.table({"input_ids": rows, "labels": rows})
