"""Folders that are either complete or invisible, wherever the job is killed."""

from __future__ import annotations

import glob
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from colo_plugin.checkpoint.locks import locked
from colo_plugin.comm.group import Group
from colo_plugin.config import refuse

STAGING = ".colo-staging"
SECONDS_TO_APPEAR = 10.0  # network file systems show a new file late
_SAVE = "save-"
_REPLACED = "replaced-"
_IN_USE = "in-use.lock"  # shared by all jobs that have a draft here
_RENAMING = "renaming.lock"
_SEALED, _MOVING = ".colo-sealed", ".colo-moving"


def _flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _clear_leftovers(staging: Path, names: str, scratches: str) -> None:
    """Of killed saves that match the patterns. One that was killed between its two renames gets its old folder back."""
    with locked(staging / _IN_USE) as lock:
        if not lock.make_exclusive():
            return
        for old in [*staging.glob(f"{_REPLACED}{names}"), *staging.glob(f"*/{_REPLACED}{names}")]:
            folder = staging.parent / old.name.removeprefix(_REPLACED)
            if not folder.exists():
                old.rename(folder)
        (staging / _RENAMING).unlink(missing_ok=True)
        for scratch in filter(Path.is_dir, list(staging.glob(scratches))):
            shutil.rmtree(scratch, ignore_errors=True)


def recover(parent: Path) -> None:
    """Clear away all interrupted saves, unless another job is saving here now."""
    if (parent / STAGING).exists():
        _clear_leftovers(parent / STAGING, "*", "*")


@contextmanager
def _scratch(parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder in `parent` that no other job uses or clears."""
    staging = parent / STAGING
    if staging.exists():
        _clear_leftovers(staging, glob.escape(name), f"{_SAVE}{glob.escape(name)}.*")
    with locked(staging / _IN_USE):
        scratch = staging / f"{_SAVE}{name}.{uuid.uuid4().hex[:12]}"
        scratch.mkdir()
        process = os.getpid()
        try:
            yield scratch
        finally:
            if os.getpid() == process:  # not in a child that was forked during a background write
                shutil.rmtree(scratch, ignore_errors=True)  # on a full disk, this gives the room back


def discard(folder: Path) -> None:
    """Delete a folder without ever showing half of it."""
    with _scratch(folder.parent, folder.name) as scratch, suppress(FileNotFoundError):  # another job was first
        folder.rename(scratch / f"discarded-{folder.name}")


@contextmanager
def _drafting(parent: Path, target: Path, world: Group) -> Iterator[Path]:
    with ExitStack() as stack:
        scratch = parent
        with world.failing_together(f"starting {target}"):
            if world.index == 0:
                scratch = stack.enter_context(_scratch(parent, target.name))
                (scratch / target.name).mkdir()
        draft = parent / STAGING / world.broadcast_object(scratch.name, "the checkpoint's draft") / target.name
        with world.failing_together(f"starting {target}"):
            if not _appears(draft):
                raise FileNotFoundError(f"This rank does not share {parent} with rank 0. Use a shared folder.")
        yield draft


@contextmanager
def staged(folder: Path, world: Group, replaces: str | None = None, at_end: Group | None = None) -> Iterator[Path]:
    """All ranks write into the given folder, which becomes `folder` once all of them have succeeded.

    With `replaces`, an existing folder stays, with its other files, and loses the entries that match that pattern.
    `at_end` is the group of the threads that leave the block, if others than those that enter it.
    """
    at_end = at_end or world
    is_within = replaces is not None and world.broadcast_object(folder.exists(), "the checkpoint's folder")
    with ExitStack() as stack:
        drafting = _drafting(folder, folder.resolve(), world) if is_within else _drafting(folder.parent, folder, world)
        draft = stack.enter_context(drafting)
        yield draft
        at_end.barrier("every rank having written the checkpoint")
        with at_end.failing_together(f"finishing {folder}"), stack:
            if at_end.index == 0:
                _flush_to_disk(*draft.rglob("*"), draft)
                if replaces is not None and folder.exists():  # the script may have made it meanwhile
                    _merge(folder, draft, replaces)
                else:
                    _replace(folder, draft)
                    _flush_to_disk(folder.parent)


def _replace(folder: Path, draft: Path) -> None:
    old = draft.with_name(_REPLACED + folder.name)
    with locked(folder.parent / STAGING / _RENAMING, is_exclusive=True):
        with suppress(FileNotFoundError):
            folder.rename(old)
        try:
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def _merge(folder: Path, draft: Path, replaces: str) -> None:
    with locked(folder / STAGING / _RENAMING, is_exclusive=True):
        _move_in(folder, replaces)
        draft.rename(folder / _SEALED)
        _move_in(folder, replaces)


def finish_moving(folder: Path, replaces: str) -> None:
    """Once a draft is sealed it is the checkpoint. After a kill, this goes on where the save stopped."""
    if (folder / _SEALED).exists() or (folder / _MOVING).exists():
        with locked(folder / STAGING / _RENAMING, is_exclusive=True):
            _move_in(folder, replaces)


def _move_in(folder: Path, replaces: str) -> None:
    sealed, moving = folder / _SEALED, folder / _MOVING
    if sealed.exists():
        _flush_to_disk(folder)
        for old in list(folder.iterdir()):
            if re.fullmatch(replaces, old.name) or (sealed / old.name).exists():
                shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
        sealed.rename(moving)
    if moving.exists():
        for new in list(moving.iterdir()):
            new.rename(folder / new.name)
        moving.rmdir()
        _flush_to_disk(folder)


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()


def require_shared(folder: Path, world: Group) -> None:
    """Each rank writes its own optimizer shard, so all of them must see one folder."""
    token = folder / world.broadcast_object(f".colo-shared-{uuid.uuid4().hex}", "the output folder's check")
    with world.failing_together(f"writing to {folder}"):
        if world.index == 0:
            folder.mkdir(parents=True, exist_ok=True)
            token.touch()
    blind = [
        rank
        for rank, sees in enumerate(world.all_gather_object(_appears(token), "the output folder's check"))
        if not sees
    ]
    if world.index == 0:
        token.unlink()
    if blind:
        refuse([f"Ranks {blind} do not share {folder} with rank 0. Use a shared folder, or save_strategy='no'."])
