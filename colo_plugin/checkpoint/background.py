"""The thread that finishes a checkpoint while training goes on. A process has one at a time."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize


class _Write(threading.Thread):
    def __init__(self, task: Callable[[], None], about: str) -> None:
        super().__init__(name="colo-save")
        self.task: Callable[[], None] | None = task
        self.about = about
        self.error: BaseException | None = None

    def run(self) -> None:
        task, self.task = self.task, None
        assert task is not None
        try:
            task()
        except BaseException as error:
            error.add_note(f"This happened while async_save wrote {self.about} in the background.")
            self.error = error


_writes: dict[int, _Write] = {}  # by process, since a forked child inherits the object without its thread


def start(task: Callable[[], None], about: str) -> None:
    wait()
    _wait_at_exit(os.getpid())
    write = _writes[os.getpid()] = _Write(task, about)
    write.start()


def is_running() -> bool:
    write = _writes.get(os.getpid())
    return write is not None and write.is_alive()


def has_failed() -> bool:
    write = _writes.get(os.getpid())
    return write is not None and write.error is not None


def join() -> None:
    """Wait for the last write, and leave its failure for `wait` to raise."""
    if write := _writes.get(os.getpid()):
        write.join()


def wait() -> None:
    """Wait for the last write, and raise its failure once. The threads agree on it, so one rank may call alone."""
    join()
    write = _writes.pop(os.getpid(), None)
    if write and write.error:
        raise write.error


@functools.cache
def _wait_at_exit(process: int) -> None:
    # Unlike atexit, this also runs in the ranks that notebook_launcher forks, and not in their children.
    Finalize(None, _exit_if_failed, exitpriority=1)


def _exit_if_failed() -> None:
    try:
        wait()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the status
