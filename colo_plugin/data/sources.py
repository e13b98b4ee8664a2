"""Resolve a file, folder or hub name into streams of records, one for each file."""

import re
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

_KINDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PAPERWORK = {"readme", "license", "licence"}
_HELD_OUT = {"test", "eval", "validation", "valid", "val", "dev"}


def read_source(source: str, args: DataArguments, report: Report, held_out: bool) -> Iterator[Iterator[Record]]:
    path = Path(source).expanduser()
    saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
    if path.is_dir() and not saved:
        yield from (_read_file(file, args, report) for file in _list_folder(path, args, report, held_out))
    elif path.exists() and not saved:
        yield _read_file(path, args, report)
    elif saved or (_HUB_NAME.fullmatch(source) and _kind(path) not in _KINDS):
        yield _read_dataset(source, args, args.eval_split if held_out else args.data_split, saved)
    else:
        raise DataError(f"{source}: no such file or folder. Check the path; the working folder is {Path.cwd()}.")


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _list_folder(folder: Path, args: DataArguments, report: Report, held_out: bool) -> list[Path]:
    words = {
        file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
    }
    # Only a folder that has both kinds of name is divided into splits.
    divided = any("train" in name for name in words.values()) and any(name & _HELD_OUT for name in words.values())
    eval_file = Path(args.eval_data).expanduser().resolve() if args.eval_data else None
    files = []
    for file, name in words.items():
        if _kind(file) not in _KINDS or (name & _PAPERWORK and _kind(file) in (".txt", ".md")):
            report.add("files skipped, not data", str(file))
        elif (divided and bool(name & _HELD_OUT) != held_out) or file.resolve() == eval_file:
            report.add("files skipped, of another split", str(file))
        else:
            files.append(file)
    if not files:
        raise DataError(f"{folder}: no data files. Add files that end in {', '.join(_KINDS)}.")
    return files


def _read_file(path: Path, args: DataArguments, report: Report) -> Iterator[Record]:
    kind = _kind(path)
    if kind not in _KINDS:
        raise DataError(f"{path}: unknown kind of file. Save it as one of {', '.join(_KINDS)}.")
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


def _read_dataset(name: str, args: DataArguments, split: str, saved: bool) -> Iterator[Record]:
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
