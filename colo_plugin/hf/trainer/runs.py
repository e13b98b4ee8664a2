"""The start and end of a Trainer's runs, of which a process may make many."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Trainer

from colo_plugin.checkpoint import background
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.comm.world_calls import WorldCalls
from colo_plugin.compiled import requests
from colo_plugin.hf.accelerator import ddp
from colo_plugin.hf.accelerator.stepping import ColoOptimizer
from colo_plugin.hf.trainer import accumulation
from colo_plugin.hf.trainer.checkpointing import Checkpointing
from colo_plugin.hf.trainer.embedding_count import countable_embeddings
from colo_plugin.hf.trainer.stop_signal import StopSignal
from colo_plugin.params.patches import Patches


class Runs(Checkpointing):
    """The part of the Trainer's mixin that surrounds `train`."""

    _colo_is_mixin = True
    _colo_signal: StopSignal
    _colo_microbatches: list[tuple[Any, Any]]
    _colo_is_pruned: bool
    optimizer: Any
    lr_scheduler: Any

    def create_accelerator_and_postprocess(self) -> None:
        """A search calls it again for each trial. The session stays, with its layout and its process groups."""
        super().create_accelerator_and_postprocess()
        fresh = self.accelerator.colo
        session = self.accelerator.colo = getattr(self, "colo", fresh)
        session.precision = fresh.precision
        session.main_model = lambda: self.model

    def _hp_search_setup(self, trial: Any) -> None:
        """A trial may set the accumulation steps, and means them as the script does."""
        if self.hp_search_backend is None or trial is None:
            return super()._hp_search_setup(trial)
        factor = accumulation.restore(self.args)
        super()._hp_search_setup(trial)
        accumulation.scale(self.args, factor)

    def _report_to_hp_search(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Only the main process knows that optuna prunes a trial, so it stops the run on all before it raises."""

        def stop_instead(should_prune: Callable[[], bool]) -> bool:
            if should_prune():
                self._colo_is_pruned = self.control.should_training_stop = True
            return False

        with Patches() as patches:
            if hasattr(trial, "should_prune") and self.colo.ensure_mesh().world.size > 1:
                patches.wrap(trial, "should_prune", stop_instead)
            super()._report_to_hp_search(trial, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        if not hasattr(self, "callback_handler"):  # in the constructor
            return super().call_model_init(trial)
        self.colo.forget_models()
        # Or the last run's model would still be on the device when the next one arrives.
        self.callback_handler.optimizer = self.callback_handler.lr_scheduler = None
        model = self.callback_handler.model = super().call_model_init(trial)
        self.colo.claim(model)  # it may reuse a sharded part
        return model

    def _colo_claim_model(self) -> None:
        """Since the last run, the model may have been changed, gathered, or given to another Trainer."""
        self.model = self.model_wrapped = requests.plain(ddp.unwrap(self.model))
        session, optimizer = self.colo, self.optimizer
        sharded = session.models.get(self.model)
        if sharded and optimizer is None and not sharded.is_as_planned():
            self.model._colo_release()
        if not session.claim(self.model) and isinstance(optimizer, ColoOptimizer):
            current = set(map(id, self.model.parameters()))
            if not current.issuperset(map(id, optimizer.sharded.state.bindings)):
                self.optimizer = self.lr_scheduler = None  # they were for another model, as before a merge of adapters

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with countable_embeddings(self.model):
            return super().create_optimizer(*args, **kwargs)

    def _colo_set_accumulation(self) -> None:
        """Another Trainer with the same arguments may have set it for its own layout."""
        mesh = self.colo.ensure_mesh()
        accumulation.restore(self.args)
        accumulation.scale(self.args, ParallelDims.of(self.colo.given, mesh.world.size).dp // mesh.dims.dp)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        WorldCalls.stop_any()
        background.wait()
        if self.model_init is None:
            self._colo_claim_model()
        self._colo_check_folder()
        self._colo_set_accumulation()
        self._colo_microbatches = []
        self._colo_is_pruned = False
        with self._colo_saving(), self.colo.ensure_mesh().watchdog.watching(), self._colo_signal.listening():
            output = super().train(*args, **kwargs)
        if self._colo_is_pruned:
            raise importlib.import_module("optuna").TrialPruned
        return output

    train.__signature__ = inspect.signature(Trainer.train)  # type: ignore[attr-defined]
