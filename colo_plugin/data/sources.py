"""Resolve a file, folder or hub name into streams of records, one for each file."""

import re
from collections.abc import Iterator
from pathlib import Path

from .arguments import DataArguments
from .columns import Record
from .readers import KINDS, kind_of, read_dataset, read_file
from .report import DataError, Report

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PAPERWORK = {"readme", "license", "licence"}
_HELD_OUT = {"test", "eval", "validation", "valid", "val", "dev"}


def read_source(source: str, args: DataArguments, report: Report, held_out: bool) -> Iterator[Iterator[Record]]:
    path = Path(source).expanduser()
    saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
    if path.is_dir() and not saved:
        yield from (read_file(file, args, report) for file in _list_folder(path, args, report, held_out))
    elif path.exists() and not saved:
        yield read_file(path, args, report)
    elif saved or (_HUB_NAME.fullmatch(source) and kind_of(path) not in KINDS):
        yield read_dataset(source, args, args.eval_split if held_out else args.data_split, saved)
    else:
        raise DataError(f"{source}: no such file or folder. Check the path; the working folder is {Path.cwd()}.")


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
        if kind_of(file) not in KINDS or (name & _PAPERWORK and kind_of(file) in (".txt", ".md")):
            report.add("files skipped, not data", str(file))
        elif (divided and bool(name & _HELD_OUT) != held_out) or file.resolve() == eval_file:
            report.add("files skipped, of another split", str(file))
        else:
            files.append(file)
    if not files:
        raise DataError(f"{folder}: no data files. Add files that end in {', '.join(KINDS)}.")
    return files
