"""Keeps a data loader's workers alive through a SIGTERM, so that the step that is to be saved can end.

Launchers and schedulers signal a rank's whole process group, and torch raises in a rank whose worker has died.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader


@functools.cache
def shield_workers() -> None:
    """From now on, a new worker heeds only the SIGTERM of the process that started it. It still ends with that one."""
    start = DataLoader._get_iterator

    @functools.wraps(start)
    def start_shielded(loader: DataLoader[Any]) -> Any:
        if loader.num_workers == 0:
            return start(loader)
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if method == "forkserver":  # the server would pass the blocked signal on to processes that are no workers
            return start(loader)
        if method == "spawn":
            resource_tracker.ensure_running()  # starting it unblocks the signal
        own_init = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_init_worker, os.getpid(), own_init)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # all of a worker's threads inherit it
        try:
            return start(loader)
        finally:
            loader.worker_init_fn = own_init
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    DataLoader._get_iterator = start_shielded  # type: ignore[assignment,method-assign]


def _init_worker(parent: int, own_init: Callable[[int], None] | None, worker_id: int) -> None:
    threading.Thread(target=_exit_when_told_by, args=(parent,), daemon=True).start()
    if own_init is not None:
        own_init(worker_id)


def _exit_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
