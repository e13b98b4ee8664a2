"""The size and hash of each file of a checkpoint. See docs/checkpoint-format.md."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from operator import index
from pathlib import Path
from typing import NamedTuple

import xxhash

from colo_plugin.checkpoint.files import EARLIER, CheckpointError, write_json
from colo_plugin.checkpoint.sharing import deal
from colo_plugin.comm.group import Group

logger = logging.getLogger("colo_plugin")
VERSION = 1
NAME = "colo_checksums.json"
_MOST_NAMED = 8
# They are there for `from_pretrained`, and people edit them or leave them out of a copy.
_UNREAD = (
    r"(.*/)?((\w+_)?config\.json|README\.md|training_args\.bin|.*\.(py|jinja)"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece)\.\w+)"
)


class Checksum(NamedTuple):
    size: int
    xxh3_64: str

    @classmethod
    def of(cls, path: Path) -> Checksum:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_64)
            return cls(file.tell(), digest.hexdigest())


def store(folder: Path, checksums: Mapping[str, Checksum]) -> None:
    files = {name: checksums[name]._asdict() for name in sorted(checksums)}
    write_json(folder / NAME, {"version": VERSION, "files": files}, indent=1)


def read(folder: Path) -> dict[str, Checksum]:
    """Empty for a checkpoint of the stock Trainer or of an earlier release."""
    path = folder / NAME
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if (version := index(content["version"])) <= VERSION:
            return {name: Checksum(index(entry["size"]), entry["xxh3_64"]) for name, entry in content["files"].items()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged ({type(error).__name__}: {error}). {EARLIER} Or delete it, to resume unverified."
        ) from error
    raise CheckpointError(
        f"{path} has format version {version}, and this release reads {VERSION}. Upgrade colo_plugin."
    )


def write(folder: Path, known: Mapping[Path, Checksum], world: Group) -> None:
    """Each rank brings the checksums that it took while writing. The first rank reads the remaining, small files."""
    mine = {
        path.relative_to(folder).as_posix(): checksum for path, checksum in known.items() if path.is_relative_to(folder)
    }
    everyone = world.all_gather_object(mine, "the checkpoint's checksums")
    with world.failing_together(f"writing {folder / NAME}"):
        if world.index == 0:
            checksums = {name: checksum for theirs in everyone for name, checksum in theirs.items()}
            for path in filter(Path.is_file, folder.rglob("*")):
                if (name := path.relative_to(folder).as_posix()) not in checksums:
                    checksums[name] = Checksum.of(path)
            checksums.pop(NAME, None)  # a hook may have copied another checkpoint's
            store(folder, checksums)


def _problem(path: Path, expected: Checksum) -> str | None:
    try:
        if (size := path.stat().st_size) != expected.size:
            return f"{path} is damaged: it has {size} bytes, and was saved with {expected.size}."
        if Checksum.of(path) != expected:
            return f"{path} is damaged: its checksum is not the one that it was saved with."
    except FileNotFoundError:
        return f"{path} is missing."
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})."
    return None


def verify(folder: Path, world: Group, only: str = ".*", advice: str = "") -> None:
    """Each rank reads a share of the files that match `only`, and all ranks raise the same error."""
    checksums: dict[str, Checksum] = {}
    with world.failing_together(f"opening {folder}"):
        checksums = {name: checksum for name, checksum in read(folder).items() if re.fullmatch(only, name)}
    share = deal({name: checksum.size for name, checksum in checksums.items()}, world.size)[world.index]
    mine = [(name, problem) for name in share if (problem := _problem(folder / name, checksums[name]))]
    found = sorted(each for theirs in world.all_gather_object(mine, "the damaged files") for each in theirs)
    unread = [problem for name, problem in found if re.fullmatch(_UNREAD, name)]
    problems = [problem for _, problem in found if problem not in unread]
    if unread and world.index == 0:
        logger.warning("\n  ".join(["[colo] These files are not as saved, but a resume does not read them:", *unread]))
    if problems:
        more = [f"{len(problems) - _MOST_NAMED} more files have such faults."] if len(problems) > _MOST_NAMED else []
        fix = (
            f"{EARLIER} Or copy this one again. If you edited or deleted a file on purpose, remove its entry from "
            f"{folder / NAME}, or delete that file to resume unverified. {advice}"
        )
        raise CheckpointError("\n".join([*problems[:_MOST_NAMED], *more, fix.strip()]))
