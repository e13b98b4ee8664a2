"""Resolve a file, folder or hub name into shards: runs of records that can be read apart from each other."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from .arguments import DataArguments
from .columns import Record
from .readers import KINDS, dataset_records, kind_of, open_dataset, read_file
from .report import DataError, Report
from .sample import sample_records

SAMPLE = "the model-written sample"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PAPERWORK = {"readme", "license", "licence"}
_HELD_OUT = {"test", "eval", "validation", "valid", "val", "dev"}
_SHARDS_OF_A_SAVED_SET = 1024


@dataclass(frozen=True)
class Shard:
    name: str  # within its source, so that a corpus may move
    size: int  # a file's bytes, or 1 for each of a data set's equal shards
    read: Callable[[Report], Iterator[Record]]


@dataclass(frozen=True)
class Source:
    name: str
    shards: list[Shard]
    files: list[Path]  # all that the records depend on


def cache_root(args: DataArguments) -> Path:
    return Path(args.data_cache or datasets.config.HF_DATASETS_CACHE).expanduser() / "colo_plugin"


def find_source(args: DataArguments, report: Report, preferences: bool, held_out: bool) -> Source:
    """That of --data, or with `held_out` that of --eval_data."""
    name = args.eval_data if held_out else args.data
    if not name:
        return Source(SAMPLE, [Shard(SAMPLE, 1, partial(_read_sample, preferences))], [])
    path = Path(name).expanduser()
    saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
    if path.exists() and not saved:
        files = _list_folder(path, args, report, held_out) if path.is_dir() else [path]
        root = path if path.is_dir() else path.parent
        shards = [
            Shard(str(file.relative_to(root)), file.stat().st_size, partial(read_file, file, args)) for file in files
        ]
        return Source(name, shards, files)
    if saved or (_HUB_NAME.fullmatch(name) and kind_of(path) not in KINDS):
        return _dataset_source(name, args, saved, held_out)
    raise DataError(f"{name}: no such file or folder. Check the path; the working folder is {Path.cwd()}.")


def _read_sample(preferences: bool, report: Report) -> Iterator[Record]:
    return sample_records(preferences)


def _dataset_source(name: str, args: DataArguments, saved: bool, held_out: bool) -> Source:
    is_streamed = args.streaming and not held_out
    rows = open_dataset(name, args, args.eval_split if held_out else args.data_split, saved, is_streamed)
    if not is_streamed:
        files = [Path(file["filename"]) for file in rows.cache_files]
        return Source(name, [Shard(rows._fingerprint, 1, partial(_read_shard, name, rows, 0, 1))], files)
    count = max(min(len(rows), _SHARDS_OF_A_SAVED_SET), 1) if saved else rows.num_shards
    length = f" of {len(rows)} rows" if saved else f" of {name}"
    shards = [Shard(f"{index}{length}", 1, partial(_read_shard, name, rows, index, count)) for index in range(count)]
    return Source(name, shards, [])


def _read_shard(name: str, rows: Any, index: int, count: int, report: Report) -> Iterator[Record]:
    if count == 1:
        return dataset_records(name, rows)
    return dataset_records(f"{name}, shard {index + 1} of {count}", rows.shard(count, index))


def _list_folder(folder: Path, args: DataArguments, report: Report, held_out: bool) -> list[Path]:
    cache = cache_root(args).resolve()
    root = folder.resolve()
    words = {
        file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        if not (root / file.relative_to(folder)).is_relative_to(cache)
    }
    # Only a folder that has both kinds of name is divided into splits.
    divided = any("train" in name for name in words.values()) and any(name & _HELD_OUT for name in words.values())
    eval_path = Path(args.eval_data or folder).expanduser().resolve()
    holds_eval_data = not root.is_relative_to(eval_path)
    files = []
    for file, name in words.items():
        if kind_of(file) not in KINDS or (name & _PAPERWORK and kind_of(file) in (".txt", ".md")):
            report.add("files skipped, not data", str(file))
        elif (divided and bool(name & _HELD_OUT) != held_out) or (
            holds_eval_data and file.resolve().is_relative_to(eval_path)
        ):
            report.add("files skipped, of another split", str(file))
        else:
            files.append(file)
    if not files:
        raise DataError(f"{folder}: no data files. Add files that end in {', '.join(KINDS)}.")
    return files
