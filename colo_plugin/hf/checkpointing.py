"""The Trainer's saving and resuming, for a sharded model."""

from __future__ import annotations

import logging
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from colo_plugin.checkpoint import files
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.hf import saving
from colo_plugin.hf.job import Job

logger = logging.getLogger("colo_plugin")


def _load_small_file(path: Path) -> Any:
    try:
        return torch.load(path, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise files.CheckpointError(f"{path} is missing or damaged ({error}). Use an earlier checkpoint.") from error


class Checkpointing(Trainer):
    colo: Job
    _colo_staging: Path | None = None

    def _colo_check_folder(self) -> None:
        world, folder = self.colo.topology.world, Path(self.args.output_dir)
        if world.index == 0:
            files.recover(folder)
        if self.args.save_strategy != "no":
            files.require_shared(folder, world)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Gather-on-save. It cannot be a callback, since `on_save` fires after the files are written."""
        folder = Path(output_dir or self.args.output_dir)
        if self.model not in self.colo.models:
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        saving.save_model(self.colo.models[self.model], folder)
        model, self.model = self.model, _Saved()  # type: ignore[has-type]
        try:
            super()._save(os.fspath(folder))  # the tokenizer and the arguments
        finally:
            self.model = model

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._colo_staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._colo_staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Any, trial: Any, **kwargs: Any) -> None:
        run, state = Path(self._get_output_dir(trial)), self.state
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        with files.staged(folder, self.colo.topology.world) as draft:
            self._colo_staging = draft.parent
            try:
                super()._save_checkpoint(model, trial, **kwargs)
            finally:
                self._colo_staging = None
            best = run / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
            if state.best_global_step and (best == folder or best.exists()):
                state.best_model_checkpoint = os.fspath(best)
                if self.args.should_save:
                    state.save_to_json(os.fspath(draft / TRAINER_STATE_NAME))
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.fspath(folder))
        if self.args.should_save:
            self._colo_rotate(folder)

    def _colo_rotate(self, newest: Path) -> None:
        everything = list(map(Path, sort_checkpoints(os.fspath(newest.parent), use_mtime=True)))
        protected = (newest, Path(self.state.best_model_checkpoint or newest))
        excess = len(everything) - (self.args.save_total_limit or len(everything))
        for folder in [folder for folder in everything if folder not in protected][: max(excess, 0)]:
            files.discard(folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.optimizer.sharded.save(Path(output_dir), {"global_batch": self.get_total_train_batch_size(self.args)})
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.accelerator.prepare_model(self.model)
        files.read_json(Path(resume_from_checkpoint) / TRAINER_STATE_NAME)
        saving.load_model(self.colo.models[self.model], Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        saving.load_model(self.colo.models[self.model], Path(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder, gradients = Path(checkpoint), self.colo.engine.gradients
        about = self.optimizer.sharded.load(folder, OPTIMIZER_NAME)
        self.lr_scheduler.load_state_dict(_load_small_file(folder / SCHEDULER_NAME))
        if gradients.loss_scale and (folder / SCALER_NAME).exists():
            gradients.loss_scale = LossScale.from_torch(_load_small_file(folder / SCALER_NAME))
        before, now = (
            about.get("global_batch") or self._colo_stock_batch(folder),
            self.get_total_train_batch_size(self.args),
        )
        if before and before != now and self.is_world_process_zero():
            logger.warning(
                f"[colo] {folder} was trained with a global batch of {before}, and this run has {now}. The schedule "
                "and the position in the data count steps, so rows will be skipped or seen again. To continue "
                f"exactly, keep per-device batch x data-parallel ranks x accumulation steps at {before}."
            )

    def _colo_stock_batch(self, folder: Path) -> int | None:
        """A stock checkpoint does not say, but its share of an epoch does."""
        state = self.state
        try:
            batch = state.epoch * len(self.train_dataset) / state.global_step
        except (TypeError, ZeroDivisionError):
            return None
        is_same = abs(batch / self.get_total_train_batch_size(self.args) - 1) < 0.25  # an epoch's last step is short
        return None if is_same else round(batch)


class _Saved(saving.PreTrainedModel):
    """Stands in for a model whose weights are already written."""

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        pass
