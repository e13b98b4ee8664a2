"""Stream the records of one file or data set."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from .arguments import DataArguments
from .columns import Record
from .json_rows import read_json
from .report import DataError, Report, too_large
from .table_rows import read_table
from .textfile import TextFile

KINDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, args: DataArguments, report: Report) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise DataError(f"{path}: unknown kind of file. Save it as one of {', '.join(KINDS)}.")
    try:
        if kind == ".parquet":
            with pq.ParquetFile(path) as table:
                yield from _numbered(str(path), (row for part in table.iter_batches(256) for row in part.to_pylist()))
            return
        with closing(TextFile(path, args, report)) as file:
            if kind in (".csv", ".tsv"):
                yield from read_table(file, args, "," if kind == ".csv" else "\t")
            elif kind in (".txt", ".md"):
                yield from _read_text(file, args)
            else:
                yield from read_json(file, may_be_wrapped=kind == ".json")
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise DataError(f"{path}: cannot be read ({error}). Check that it is a whole {kind} file.") from error


def _read_text(file: TextFile, args: DataArguments) -> Iterator[Record]:
    column = args.text_column or "text"
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(file, 1):
        text = line.rstrip()
        if text and not lines:
            start, size = number, -1
        if text or lines:
            lines.append(text)
            size += len(text) + 1
            if size > file.limit:
                raise too_large(file.at(start), file.limit)
        if lines and (args.text_unit == "line" or (args.text_unit == "paragraph" and not text)):
            yield file.at(start), {column: "\n".join(lines).rstrip()}
            lines = []
    if lines:
        yield file.at(start), {column: "\n".join(lines).rstrip()}


def read_dataset(name: str, args: DataArguments, split: str, saved: bool) -> Iterator[Record]:
    try:
        if saved:
            rows = datasets.load_from_disk(str(Path(name).expanduser()))
            rows = rows[split] if isinstance(rows, dict) else rows
        else:
            rows = datasets.load_dataset(name, args.data_config, split=split)
    except Exception as error:  # the hub client's errors share no base class
        raise DataError(
            f"{name}: not a file, and its {split!r} split does not load as a data set ({error}). "
            "Check the name, --data_config, and --data_split or --eval_split."
        ) from error
    yield from _numbered(name, iter(rows))


def _numbered(name: str, rows: Iterator[dict[str, Any]]) -> Iterator[Record]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
