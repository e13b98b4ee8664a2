"""Locks between jobs that share a folder. The system releases those of a job that is killed."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


class Lock:
    """A held `flock`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def make_exclusive(self) -> bool:
        """Returns false if another job holds it too, or if the file system cannot tell. It may then be lost."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


def _is_at(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


def _acquire(path: Path, mode: int) -> IO[bytes]:
    while True:
        with suppress(FileExistsError):  # `exist_ok` fails if another job removes the folder at that moment
            path.parent.mkdir(parents=True)
        with suppress(FileNotFoundError), path.open("a+b") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                raise
            except OSError:  # no locks, as on Lustre by default; each file system has its own code for that
                pass
            if _is_at(file, path):  # its last holder may have removed it meanwhile
                return os.fdopen(os.dup(file.fileno()), "a+b")


@contextmanager
def locked(path: Path, is_exclusive: bool = False) -> Iterator[Lock]:
    """Wait for the lock. Its last holder removes the file, and the file's folder if that is then empty."""
    with _acquire(path, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) as file:
        lock = Lock(file)
        process = os.getpid()
        try:
            yield lock
        finally:
            if os.getpid() == process:  # a child that was forked meanwhile shares the lock, and must leave it alone
                _release(lock, path)


def _release(lock: Lock, path: Path) -> None:
    with suppress(OSError):
        is_last = lock.make_exclusive() and _is_at(lock.file, path)
        if is_last:
            path.unlink()
        fcntl.flock(lock.file, fcntl.LOCK_UN)  # closing would not do, while a loader's worker has the file open too
        if is_last:
            lock.file.close()  # NFS keeps an open file in its folder
            path.parent.rmdir()
