"""SIGTERM in a hand-written loop: all ranks finish the step, save if they know where, and exit.

The ranks agree in the optimizer's step, but the loop has yet to advance its scheduler and its own counters. So they
stop when the next step begins.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from colo_plugin.checkpoint import background, edits
from colo_plugin.hf.trainer.loader_workers import shield_workers
from colo_plugin.hf.trainer.stop_signal import Handler, StopSignal
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
SPARE_SECONDS = 60.0  # beyond twice the longest step, before the loop counts as over


class LoopSignal:
    """One Accelerator's. It listens from the first step on, unless the script has a handler of its own."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = weakref.ref(accelerator)
        self.saved_to: Path | None = None
        self.loaded_from: Path | None = None
        self.is_set = False
        self.is_agreed = False
        self.num_steps = 0
        self.num_optimizers = 0
        self.stepped: set[int] = set()  # the optimizers, in this step of the loop
        self.last_step_at: float | None = None
        self.longest_step = 0.0
        self.timer: threading.Timer | None = None

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        shield_workers()
        self.num_optimizers += 1
        optimizer.register_step_post_hook(partial(self._after_step, self.num_optimizers))

    def _after_step(self, number: int, *_: Any) -> None:
        accelerator = self.accelerator()
        is_round_over = number in self.stepped or len(self.stepped) + 1 == self.num_optimizers
        self.stepped.add(number)
        if accelerator is None or not is_round_over:
            return
        self.stepped.clear()
        self.num_steps += 1
        now = time.monotonic()
        if self.last_step_at is None:
            self._listen()
        else:
            self.longest_step = max(self.longest_step, now - self.last_step_at)
        self.last_step_at = now
        if self.is_agreed:
            return
        flags = [self.is_set, background.has_failed()]  # one message serves both
        is_set, has_failed = accelerator.colo.ensure_mesh().world.all_reduce_max(flags, "the optimizer's step")
        edits.accept()
        if has_failed:
            background.wait()
        if is_set:
            self.is_agreed = True
            self._restart_timer()
            self._stop_at_next_step(accelerator)

    def _listen(self) -> None:
        present = signal.getsignal(signal.SIGTERM)
        if present == signal.SIG_DFL or isinstance(present, Handler):
            handler = Handler(self._note)
            handler.install()
            weakref.finalize(self.accelerator(), handler.remove)

    def _seconds_left(self) -> float:
        return (self.last_step_at or 0) + 2 * self.longest_step + SPARE_SECONDS - time.monotonic()

    def _note(self) -> bool:
        if not self.is_set and not self.is_agreed:
            if self.accelerator() is None or self._seconds_left() <= 0:
                return False
            self.is_set = True
            self._restart_timer()
        return True

    def _restart_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = threading.Timer(self._seconds_left(), _give_up)
        self.timer.daemon = True
        self.timer.start()

    def _stop_at_next_step(self, accelerator: Any) -> None:
        patches = Patches()
        loaders = [loader for loader in accelerator._dataloaders if getattr(loader, "use_stateful_dataloader", False)]
        positions = [loader.state_dict() for loader in loaders]

        def stop(*_: Any, **__: Any) -> NoReturn:
            patches.undo()
            for loader, position in zip(loaders, positions, strict=True):
                loader.state_dict = position.copy  # it has given the next step's batch by now
            self._stop(accelerator)

        def stop_if_training(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():  # an evaluation may run on one rank, or on swapped weights
                stop()
            return call(*args, **kwargs)

        for name in ("accumulate", "pipeline_step"):
            patches.wrap(accelerator, name, stop)
        for module in {module for model in accelerator.colo.models for module in model.modules()}:
            # Not a hook, which would run on the first pipeline stage while the others wait for its output.
            patches.wrap(module, "_call_impl", stop_if_training)

    def _choose_save(self, accelerator: Any) -> Callable[[], Any] | None:
        """Never into one of the script's own folders, whose name or other files may say which step it holds."""
        if accelerator.project_configuration.automatic_checkpoint_naming:
            return accelerator.save_state
        if accelerator.project_dir is not None and self.saved_to is None:
            return partial(accelerator.save_state, os.path.join(accelerator.project_dir, "sigterm-state"))
        if known := self.saved_to or self.loaded_from:
            name = f"sigterm-after-{known.name.removeprefix('sigterm-after-')}"
            return partial(accelerator.save_state, os.fspath(known.with_name(name)))
        return None

    def _stop(self, accelerator: Any) -> NoReturn:
        if self.timer is not None:
            self.timer.cancel()
        # The main process may be the only one that has saved before.
        world = accelerator.colo.ensure_mesh().world
        self.saved_to, self.loaded_from = world.broadcast_object((self.saved_to, self.loaded_from), "where to save")
        if save := self._choose_save(accelerator):
            outcome = f"Saved the state to {save()}."
            background.wait()
        else:
            outcome = "Nothing was saved: give the Accelerator a project_dir, or call save_state once."
        world.barrier("the end of the save")  # the launcher ends the other ranks once one has exited
        if world.index == 0:
            logger.warning(f"[colo] SIGTERM, after {self.num_steps} steps of this run. {outcome} Exiting.")
        raise SystemExit(StopSignal.EXIT_STATUS)


def _give_up() -> None:
    background.join()
    print("[colo] No training step followed the SIGTERM, so nothing was saved. Exiting.", file=sys.stderr, flush=True)
    os._exit(StopSignal.EXIT_STATUS)
