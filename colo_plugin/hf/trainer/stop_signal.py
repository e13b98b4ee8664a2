"""Lets a job that is told to stop finish its step and save it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from colo_plugin.checkpoint import background
from colo_plugin.hf.trainer.loader_workers import shield_workers


class Handler:
    """A SIGTERM handler of the plugin's. `note` returns false once there is nothing left to save."""

    def __init__(self, note: Callable[[], bool]) -> None:
        self.note = note
        self.previous: Any = signal.SIG_DFL

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.previous = signal.signal(signal.SIGTERM, self) or signal.SIG_DFL

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def remove(self) -> None:
        """A handler that the script has set since then stays."""
        if self._is_installed() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.previous)

    def __call__(self, *_: Any) -> None:
        if not self.note() and self._is_installed():
            self.remove()
            background.join()
            signal.raise_signal(signal.SIGTERM)


def _remove_handlers() -> None:
    """A forked child has no step to finish, and `Process.terminate` must end it."""
    while isinstance(handler := signal.getsignal(signal.SIGTERM), Handler):
        signal.signal(signal.SIGTERM, handler.previous)


os.register_at_fork(after_in_child=_remove_handlers)


class StopSignal:
    """Notes a SIGTERM, so that the step can end and be saved. The script's own handler runs after that."""

    EXIT_STATUS = 128 + signal.SIGTERM

    def __init__(self) -> None:
        self.is_set = False
        shield_workers()

    def _note(self) -> bool:
        self.is_set = True
        return True

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.is_set = False
        handler = Handler(self._note)
        handler.install()
        try:
            yield
        finally:
            handler.remove()
            if self.is_set and callable(handler.previous):
                handler.previous(signal.SIGTERM, None)
