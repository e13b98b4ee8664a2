"""Stream the records of one file or data set."""

import lzma
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from .arguments import DataArguments
from .columns import ArrowRow, Record
from .json_rows import read_json
from .report import DataError, Report, too_large
from .table_rows import read_table
from .textfile import DECOMPRESSORS, TextFile, open_binary

KINDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".md")
_BATCH_ROWS = 256


def kind_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in DECOMPRESSORS else name).suffix


def read_file(path: Path, args: DataArguments, report: Report) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise DataError(f"{path}: unknown kind of file. Save it as one of {', '.join(KINDS)}.")
    try:
        if kind in (".parquet", ".arrow"):
            batches = _parquet_batches(path) if kind == ".parquet" else _arrow_batches(path)
            yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
            return
        with closing(TextFile(path, args, report)) as file:
            if kind in (".csv", ".tsv"):
                yield from read_table(file, args, "," if kind == ".csv" else "\t")
            elif kind in (".txt", ".md"):
                yield from _read_text(file, args)
            else:
                yield from read_json(file, may_be_wrapped=kind == ".json")
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise DataError(f"{path}: cannot be read ({error}). Check that it is a whole {kind} file.") from error


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with open_binary(path) as raw, pq.ParquetFile(raw, pre_buffer=False) as table:  # or it keeps all that it read
        yield from table.iter_batches(_BATCH_ROWS)


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """`datasets` writes Arrow's stream format. pandas and Polars write its file format."""
    with open_binary(path) as raw:
        is_stream = raw.read(6) != b"ARROW1"
    with open_binary(path) as raw:
        if is_stream:
            batches = pa.ipc.open_stream(raw)
        else:
            file = pa.ipc.open_file(raw)
            batches = map(file.get_batch, range(file.num_record_batches))
        for batch in batches:
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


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


def open_dataset(name: str, args: DataArguments, split: str, saved: bool, streaming: bool) -> Any:
    try:
        if saved:
            rows = datasets.load_from_disk(str(Path(name).expanduser()))
            rows = rows[split] if isinstance(rows, dict) else rows
        elif streaming:
            rows = datasets.load_dataset(name, args.data_config, split=split, streaming=True)
        else:
            rows = datasets.load_dataset(name, args.data_config, split=split)
    except Exception as error:  # the hub client's errors share no base class
        raise DataError(
            f"{name}: not a file, and its {split!r} split does not load as a data set ({error}). "
            "Check the name, --data_config, and --data_split or --eval_split."
        ) from error
    # A saved format gives arrays in place of lists. Media is never trained, so it is not decoded.
    rows = rows.with_format(None)
    for column, feature in (rows.features or {}).items():  # a stream may not know them
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            rows = rows.cast_column(column, type(feature)(decode=False))
    return rows


def dataset_records(name: str, rows: Any) -> Iterator[Record]:
    """In batches, since a stream that is iterated in a data loader's worker would shard itself once more."""
    batches = rows.iter(_BATCH_ROWS)
    by_row = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    return _numbered(name, by_row)


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    return ((f"{name}, row {number}", ArrowRow(row)) for number, row in enumerate(rows, 1))
