"""Read, tokenize and split data for each kind of training."""

from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from colo_plugin.config import ISOLATED_DOCUMENTS

from . import cache, storing
from .arguments import DataArguments
from .encoder import Encoder
from .report import DataError, Report
from .rows import Kind
from .sources import Source, find_source
from .splits import Split, Splits
from .stream import PackedStream, hold_out_head
from .tokenized import IGNORED
from .tokenizing import as_batch, tokenize


def load_supervised(args: DataArguments, tokenizer: Any) -> Splits:
    """Rows of `input_ids` and `labels` that train on answers only, or on all of a plain text."""
    return _load(args, tokenizer, "supervised")


def load_packed(args: DataArguments, tokenizer: Any) -> Splits:
    """Documents joined by the end token and cut into rows of `max_length`, every token trained."""
    splits = _stream(args, tokenizer) if args.streaming else _load(args, tokenizer, "packed")
    if args.isolate_documents:
        splits.train.info.description = ISOLATED_DOCUMENTS
    return splits


def load_preferences(args: DataArguments, tokenizer: Any) -> Splits:
    """Rows of `prompt`, `chosen` and `rejected` for TRL's `DPOTrainer`."""
    return _load(args, tokenizer, "preferences")


def _load(args: DataArguments, tokenizer: Any, kind: Kind) -> Splits:
    for flag in ("streaming", "isolate_documents"):
        if getattr(args, flag) and kind != "packed":
            raise DataError(f"--{flag} is for packed rows, as in pretrain.py and load_packed. Remove it.")
    encoder = Encoder(tokenizer, args.max_length)
    report = Report()
    sources = [find_source(args, report, kind == "preferences", held_out=False)]
    if args.eval_data:
        sources.append(find_source(args, report, kind == "preferences", held_out=True))
    entry = cache.find_entry(args, kind, sources, tokenizer, report)
    about = cache.open_entry(entry, partial(_build, sources, args, encoder, kind))
    report.merge(about["counts"], about["first"])
    train = Split.of_file(entry / "train.arrow", about["train"])
    held = Split.of_file(entry / "eval.arrow", about["eval"])
    return Splits(train, held, about["prompts"], report, tokenizer)


def _build(sources: list[Source], args: DataArguments, encoder: Encoder, kind: Kind, folder: Path) -> dict[str, Any]:
    report = Report()

    def write(name: str, batches: storing.Batches) -> str:
        rows = storing.packed(batches, args) if kind == "packed" else batches
        return str(storing.write_rows(folder / f"{name}.arrow", rows))

    train = tokenize(sources[0], args, encoder, report, kind)
    if args.eval_data:
        about_train = write("train", train)
        held = tokenize(sources[1], args, encoder, report, kind)
    else:
        drawn: list[pa.RecordBatch] = []
        about_train = write("train", storing.hold_out(train, drawn, args, folder))
        held = iter(drawn)
    first = list(islice(held, 3))
    about_eval = write("eval", chain(first, held))
    about = {"train": about_train, "eval": about_eval, "prompts": _prompts(first)}
    return about | {"counts": report.counts, "first": report.first}


def _stream(args: DataArguments, tokenizer: Any) -> Splits:
    encoder = Encoder(tokenizer, args.max_length)
    report = Report()
    source = find_source(args, report, preferences=False, held_out=False)
    if args.eval_data:
        held_source = find_source(args, report, preferences=False, held_out=True)
        held = list(tokenize(held_source, args, encoder, report, "packed"))
        stream = PackedStream(source, args, encoder, {})
        next(iter(stream))  # data that cannot be read should stop the run before the model loads
    else:
        documents, num_skipped = hold_out_head(source, args, encoder, report)
        held = [as_batch(documents)]
        stream = PackedStream(source, args, encoder, num_skipped)
    train = Split(stream, stream, f"streamed from {len(source.shards):,} shards; rows are counted as they are read")
    table = pa.Table.from_batches(list(storing.packed(held, args)))
    return Splits(train, table, _prompts(held), report, tokenizer)


def _prompts(batches: list[pa.RecordBatch]) -> list[list[int]]:
    rows = pa.Table.from_batches(batches).slice(0, 3).to_pylist()
    return [_prompt(row["input_ids"], row["labels"]) for row in rows]


def _prompt(ids: list[int], labels: list[int]) -> list[int]:
    """What precedes the first answer, or the opening of a plain text."""
    first = next((index for index, label in enumerate(labels) if label != IGNORED), len(ids))
    return ids[: first if first > 1 else max(1, min(16, len(ids) // 2))]
