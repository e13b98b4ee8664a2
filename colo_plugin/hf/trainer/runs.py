"""The start and end of a Trainer's runs, of which a process may make many."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from transformers import Trainer

from colo_plugin.hf.trainer.checkpointing import Checkpointing
from colo_plugin.hf.trainer.stop_signal import StopSignal


class Runs(Checkpointing):
    """The part of the Trainer's mixin that surrounds `train`."""

    _colo_is_mixin = True
    _colo_signal: StopSignal
    _colo_microbatches: list[tuple[Any, Any]]
    optimizer: Any
    lr_scheduler: Any

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self.colo.forget_models()
        return super().call_model_init(trial)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if (
            self.optimizer is not None
            and getattr(self.optimizer, "sharded", None)
            and self.model not in self.colo.models
        ):
            self.optimizer = self.lr_scheduler = None  # they belonged to the model before it was gathered
        self.model_wrapped = self.model  # or the stock method would take it for prepared
        self._colo_check_folder()
        self._colo_microbatches = []
        with self.colo.ensure_mesh().watchdog.watching(), self._colo_signal.listening():
            return super().train(*args, **kwargs)

    train.__signature__ = inspect.signature(Trainer.train)  # type: ignore[attr-defined]
