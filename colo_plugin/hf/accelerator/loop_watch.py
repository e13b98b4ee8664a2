"""The watchdog for a hand-written loop. No call encloses the loop, so it lasts until `end_training` or the exit."""

from __future__ import annotations

import sys
from multiprocessing.util import Finalize

from colo_plugin.comm.watchdog import Watchdog
from colo_plugin.hf.trainer.stop_signal import StopSignal

_running: list[Finalize] = []  # one at most


def start(watchdog: Watchdog) -> None:
    """Every rank calls it."""
    if watchdog.ring is not None and not watchdog.is_watching:
        stop()  # that of an earlier world
        # Unlike atexit, this also runs in the ranks that notebook_launcher forks.
        _running.append(Finalize(None, _Watch(watchdog).end, exitpriority=0))


def stop() -> None:
    while _running:
        _running.pop()()


class _Watch:
    def __init__(self, watchdog: Watchdog) -> None:
        self.earlier_error = getattr(sys, "last_value", None)
        self.watching = watchdog.watching(ends_with_first=True)
        self.watching.__enter__()

    def _fatal_error(self) -> BaseException | None:
        """A forked rank still has it in hand. The interpreter has printed it and left it in `last_value`."""
        error = sys.exception() or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            return None if error.code in (None, 0, StopSignal.EXIT_STATUS) else error.__context__ or error
        return None if error is self.earlier_error else error

    def end(self) -> None:
        if (error := self._fatal_error()) is None:
            self.watching.__exit__(None, None, None)
            return
        num_notes = len(getattr(error, "__notes__", ()))
        self.watching.__exit__(type(error), error, error.__traceback__)
        for note in getattr(error, "__notes__", ())[num_notes:]:
            print(f"[colo] {note}", file=sys.stderr, flush=True)
