"""What the script itself changes in a checkpoint is no damage, so those files leave the list of checksums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from pathlib import Path

from colo_plugin.checkpoint import checksums
from colo_plugin.checkpoint.files import CheckpointError, stamp_of

_pending: dict[Path, Finalize] = {}  # each runs once, at exit if not before, and never in a forked child


def _listed(folder: Path) -> dict[str, checksums.Checksum]:
    with suppress(CheckpointError):  # a resume will name it, and it must not stop a save
        return checksums.read(folder)
    return {}


def _watch(folder: Path) -> Callable[[], None]:
    before = _listed(folder)
    stamps = {name: stamp_of(folder / name) for name in before}

    def accept_changes() -> None:
        changed = {(name, before[name]) for name in before if stamp_of(folder / name) != stamps[name]}
        now = _listed(folder)  # the folder may have been moved, or replaced by another job
        if changed & now.items():
            checksums.store(folder, dict(now.items() - changed))

    return accept_changes


@contextmanager
def overwriting(folder: Path) -> Iterator[None]:
    """Around a call that saves a model, perhaps into a checkpoint."""
    accept_changes = _watch(folder)
    yield
    accept_changes()


def allow(folder: Path) -> None:
    """Until `accept` or the end of the process, the script may finish the checkpoint that it has just saved."""
    folder = folder.resolve()
    _pending[folder] = Finalize(None, _watch(folder), exitpriority=0)


def accept() -> None:
    while _pending:
        _, accept_changes = _pending.popitem()
        accept_changes()


def reject(folder: Path) -> None:
    """Before a load, so that the damage that it names stays named."""
    if pending := _pending.pop(folder.resolve(), None):
        pending.cancel()
