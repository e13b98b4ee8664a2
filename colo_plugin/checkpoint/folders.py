"""Folders that are either complete or invisible, wherever the job is killed."""

from __future__ import annotations

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse

STAGING = ".colo-staging"
SECONDS_TO_APPEAR = 10.0  # network file systems show a new file late
_REPLACED = "replaced-"
_SEALED, _MOVING = ".colo-sealed", ".colo-moving"


def _flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _clear(*leftovers: Path) -> None:
    """Other jobs may be saving next to this one, so their drafts stay."""
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        leftovers[0].parent.rmdir()


def restore(folder: Path) -> None:
    """A save that was killed between its two renames gets its old folder back."""
    old = folder.parent / STAGING / (_REPLACED + folder.name)
    if old.exists() and not folder.exists():
        old.rename(folder)


def recover(parent: Path) -> None:
    """Clear away all interrupted saves, in a folder that only this job writes to."""
    for old in (parent / STAGING).glob(f"{_REPLACED}*"):
        restore(parent / old.name.removeprefix(_REPLACED))
    shutil.rmtree(parent / STAGING, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder without ever showing half of it."""
    hidden = folder.parent / STAGING / f"discarded-{folder.name}"
    hidden.parent.mkdir(exist_ok=True)
    _clear(folder.rename(hidden))


@contextmanager
def _drafting(draft: Path, target: Path, world: Group) -> Iterator[None]:
    with world.failing_together(f"starting {target}"):
        if world.index == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
    with world.failing_together(f"starting {target}"):
        if not _appears(draft):
            raise FileNotFoundError(f"This rank does not share {draft.parent.parent} with rank 0. Use a shared folder.")
    try:
        yield
        world.all_reduce_max([0], f"every rank having written {target}")
    except Exception:
        if world.index == 0:
            _clear(draft)  # on a full disk, this gives the room back
        raise


@contextmanager
def staged(folder: Path, world: Group) -> Iterator[Path]:
    """All ranks write into the given folder, which becomes `folder` once all of them have succeeded."""
    draft = folder.parent / STAGING / folder.name
    old = draft.with_name(_REPLACED + folder.name)
    with _drafting(draft, folder, world):
        yield draft
    with world.failing_together(f"finishing {folder}"):
        if world.index == 0:
            _flush_to_disk(*draft.rglob("*"), draft)
            if folder.exists():
                shutil.rmtree(old, ignore_errors=True)
                folder.rename(old)
            draft.rename(folder)
            _flush_to_disk(folder.parent)
            _clear(old)


@contextmanager
def staged_within(folder: Path, replaces: str, world: Group) -> Iterator[Path]:
    """The same for a folder that must stay, with its other files. Entries that match `replaces` go."""
    draft = folder / STAGING / "draft"
    with world.failing_together(f"starting {folder}"):
        if world.index == 0:
            finish_moving(folder, replaces)
    with _drafting(draft, folder, world):
        yield draft
    with world.failing_together(f"finishing {folder}"):
        if world.index == 0:
            _flush_to_disk(*draft.rglob("*"), draft)
            draft.rename(folder / _SEALED)
            _clear(draft)
            finish_moving(folder, replaces)


def finish_moving(folder: Path, replaces: str) -> None:
    """Once a draft is sealed it is the checkpoint. After a kill, calling this again goes on where it stopped."""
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
