"""The folder of tokenized rows: built by one process, memory-mapped by all, and replaced when its inputs change."""

import atexit
import copy
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from datasets.fingerprint import Hasher, update_fingerprint

from colo_plugin.checkpoint.files import write_json
from colo_plugin.checkpoint.locks import locked

from .arguments import DataArguments
from .report import DataError, Report
from .sources import Source, cache_root

VERSION = 1
_INDEX = "colo_rows.json"
_IN_USE = ".in-use"
# Times may be whole seconds, within which a small file can be tokenized and edited again.
_MOST_BYTES_TO_HASH = 1 << 27

_until_exit = ExitStack()
_in_use: set[Path] = set()
atexit.register(_until_exit.close)


def find_entry(args: DataArguments, kind: str, sources: list[Source], tokenizer: Any, report: Report) -> Path:
    """The folder for these rows. Its siblings hold the same data, tokenized from other contents or in another way."""
    names = [str(Path(source.name).expanduser().resolve()) if source.files else source.name for source in sources]
    data = [kind, names, args.data_config, args.data_split, args.eval_split]
    inputs = {
        "data": [_contents(source) for source in sources],
        "options": asdict(replace(args, dry_run=False, data_cache=None)),
        "code": [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))],
        "libraries": [importlib.metadata.version(name) for name in ("transformers", "tokenizers")],
        # Such a template writes today's date into each row, and all machines must have the same rows.
        "date": str(date.today()) if "strftime_now" in str(tokenizer.chat_template) else None,
    }
    fingerprint = update_fingerprint(str(VERSION), json.dumps(inputs, default=str), {"tokenizer": _slim(tokenizer)})
    return _root(args, report) / Hasher.hash(json.dumps(data)) / fingerprint


def _slim(tokenizer: Any) -> Any:
    """A fast tokenizer keeps Python copies of its backend's vocabulary, which take twenty times as long to hash."""
    slim = copy.copy(tokenizer)
    if tokenizer.is_fast:
        vars(slim).update(_vocab=None, _merges=None)
    return slim


def _contents(source: Source) -> list[Any]:
    stats = [file.stat() for file in source.files]
    if sum(stat.st_size for stat in stats) > _MOST_BYTES_TO_HASH:
        marks: list[Any] = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    else:
        marks = list(map(_digest, source.files))
    return [[shard.name for shard in source.shards], marks]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error}). Check its permissions.") from error


def _root(args: DataArguments, report: Report) -> Path:
    root = cache_root(args)
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if args.data_cache or os.access(root, os.W_OK):
        return root
    report.add("not cached, since the folder is not writable (set --data_cache)", str(root))
    return Path(_until_exit.enter_context(tempfile.TemporaryDirectory()))


def open_entry(entry: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """What `build` returned when it wrote the entry's Arrow files. The first process to come runs it; others wait."""
    try:
        if entry not in _in_use:
            _until_exit.enter_context(locked(entry / _IN_USE))
            _in_use.add(entry)
        if (about := _read_index(entry)) is not None:
            return about
        with locked(entry / ".building", is_exclusive=True) as lock:
            if (about := _read_index(entry)) is not None:
                return about
            if lock.make_exclusive():  # not on a file system without locks
                _clear_around(entry)
            about = build(entry)
            write_json(entry / _INDEX, {"version": VERSION, "sizes": _sizes(entry), "about": about})
            return about
    except OSError as error:
        raise DataError(
            f"The tokenized rows cannot be stored in {entry} ({error}). Make room, or name a folder with --data_cache."
        ) from error


def _sizes(entry: Path) -> dict[str, int]:
    return {name: (entry / name).stat().st_size for name in ("train.arrow", "eval.arrow")}


def _read_index(entry: Path) -> dict[str, Any] | None:
    """The index is written last, so an entry without it is unfinished."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        index = json.loads((entry / _INDEX).read_bytes())
        if index["sizes"] == _sizes(entry):
            return index["about"]
    return None


def _clear_around(entry: Path) -> None:
    """Remove what a killed build left, and the entries that this one replaces, unless a running job reads them."""
    for partial in entry.glob(".*.partial"):
        partial.unlink()
    for other in set(entry.parent.iterdir()) - _in_use:
        with suppress(OSError), locked(other / _IN_USE) as lock:
            if lock.make_exclusive():
                shutil.rmtree(other)
