"""Writes a checkpoint: at once, or from a snapshot while training goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from colo_plugin.checkpoint import background, checksums, edits, folders
from colo_plugin.checkpoint.checksums import Checksum
from colo_plugin.checkpoint.files import stamp_of, write_tensors
from colo_plugin.checkpoint.snapshot import Snapshot
from colo_plugin.comm.group import Group

Tensors = Mapping[str, torch.Tensor]


class Writer:
    """Writes one rank's tensor files of one save at once, and keeps their checksums."""

    is_direct = False

    def __init__(self) -> None:
        self._written: dict[Path, tuple[Checksum, object]] = {}

    def write(self, path: Path, tensors: Tensors) -> None:
        digest = write_tensors(path, tensors, self.is_direct)
        self._written[path] = Checksum(path.stat().st_size, digest), stamp_of(path)

    def flush(self) -> dict[Path, Checksum]:
        """Returns the checksums of the files that the script's own code has not changed since."""
        return {path: checksum for path, (checksum, stamp) in self._written.items() if stamp == stamp_of(path)}


class SnapshotWriter(Writer):
    """Copies the tensors to host memory, and writes them only in `flush`, which the background thread calls."""

    is_direct = True

    def __init__(self, snapshot: Snapshot, group: Group) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.group = group  # the background threads' own
        self._queued: dict[Path, Tensors] = {}

    def write(self, path: Path, tensors: Tensors) -> None:
        self.queue(path, {name: self.snapshot.copy(tensor) for name, tensor in tensors.items()})

    def queue(self, path: Path, tensors: Tensors) -> None:
        """For tensors that read nothing but the snapshot."""
        self._queued[path] = tensors

    def flush(self) -> dict[Path, Checksum]:
        while self._queued:
            super().write(*self._queued.popitem())
        return super().flush()


@contextmanager
def writing_checkpoint(
    folder: Path, world: Group, writer: Writer, rotate: Callable[[], None], replaces: str | None = None
) -> Iterator[Path]:
    """All ranks fill the given draft, which then gets its checksums and becomes `folder`, as in `folders.staged`.

    After that the first rank calls `rotate`. With a `SnapshotWriter`, all after the block runs in the background.
    """
    edits.accept()
    group = writer.group if isinstance(writer, SnapshotWriter) else world
    if isinstance(writer, SnapshotWriter):
        folder = folder.absolute()  # the script may change its directory meanwhile
    with ExitStack() as stack:
        draft = stack.enter_context(folders.staged(folder, world, replaces, group))
        yield draft
        world.barrier("every rank having filled the checkpoint")
        staging = stack.pop_all()

    def finish() -> None:
        with staging:
            with group.failing_together(f"writing {folder}"):
                known = writer.flush()
            checksums.write(draft, known, group)
        with group.failing_together(f"deleting old checkpoints from {folder.parent}"):
            if group.index == 0:
                edits.allow(folder)
                rotate()

    if isinstance(writer, SnapshotWriter):
        background.start(finish, str(folder))
    else:
        finish()
