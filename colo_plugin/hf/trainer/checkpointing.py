"""The Trainer's saving and resuming, for a sharded model."""

from __future__ import annotations

import copy
import fnmatch
import functools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from colo_plugin.checkpoint import background, checksums, edits, files, folders
from colo_plugin.checkpoint.snapshot import Snapshot
from colo_plugin.checkpoint.writer import SnapshotWriter, Writer, writing_checkpoint
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.optimizer_checkpoint import OptimizerCheckpoint
from colo_plugin.hf.models import saving
from colo_plugin.hf.session import Session
from colo_plugin.hf.trainer.async_save import reasons_to_block
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
_TRAINING_FILES = ("colo_optimizer*", OPTIMIZER_NAME, SCHEDULER_NAME, "rng_state*.pth")
_WEIGHT_FILES = r"(.*/)?(adapter_)?model.*\.safetensors.*"
_MODEL_FILES = rf"(?!{'|'.join(map(fnmatch.translate, (*_TRAINING_FILES, SCALER_NAME)))}).*"
_WEIGHTS_ALONE = (
    f"To go on with a fresh optimizer and schedule, delete all of colo_optimizer*, {SCHEDULER_NAME} and rng_state*.pth."
)


def _rng_name(rank: int, num_ranks: int) -> str:
    return f"rng_state_{rank}.pth" if num_ranks > 1 else "rng_state.pth"


def _holds_only_the_model(folder: Path) -> bool:
    """As `save_only_model` leaves it. A checkpoint that lacks just some of these files is damaged."""
    return not any(any(folder.glob(pattern)) for pattern in _TRAINING_FILES)


def _rotate(newest: Path, best: Path, limit: int | None) -> None:
    if limit and limit > 0:
        everything = list(map(Path, sort_checkpoints(os.fspath(newest.parent), use_mtime=True)))
        unprotected = [folder for folder in everything if folder not in (newest, best)]
        for folder in unprotected[: max(len(everything) - limit, 0)]:
            folders.discard(folder)


def _adopt_early_files(folder: Path, draft: Path) -> None:
    """A subclass may start the checkpoint's folder before it calls `_save_checkpoint`, and the draft replaces that."""
    if folder.is_dir() and not (folder / TRAINER_STATE_NAME).exists():
        for path in folder.iterdir():
            # Weights and optimizer state would be those of a stock save that was killed.
            if re.fullmatch(_MODEL_FILES, path.name) and not re.fullmatch(_WEIGHT_FILES, path.name):
                shutil.move(path, draft)
        folders.discard(folder)


class Checkpointing(Trainer):
    """A checkpoint is written under a hidden name by all the ranks, and renamed once it is whole."""

    colo: Session
    model: Any
    control: Any
    _colo_staging: Path | None = None
    _colo_writer: Writer | None = None
    _colo_num_saved_ranks: int | None = None
    _colo_may_save_async = False  # a script that calls `_save_checkpoint` itself expects the folder on return
    _colo_has_warned = False
    _colo_unannounced: TrainerState | None = None  # as it was at the save that is being written in the background

    def _colo_check_folder(self) -> None:
        world, folder = self.colo.ensure_mesh().world, Path(self.args.output_dir)
        with world.failing_together(f"clearing an interrupted save from {folder}"):
            if world.index == 0:
                folders.recover(folder)
        if self.args.save_strategy != "no":
            folders.require_shared(folder, world)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The gather takes every rank, but some releases of transformers call `_save` on the writer only."""
        patches, calls = Patches(), []

        def note_call(save: Any, *args: Any, **kwargs: Any) -> None:
            calls.append(save(*args, **kwargs))

        patches.wrap(self, "_save", note_call)
        try:
            super().save_model(output_dir, _internal_call=True)
        finally:
            patches.undo()
        if not calls:
            self._save(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Gather-on-save. It cannot be a callback, since `on_save` fires after the files are written."""
        folder = Path(output_dir or self.args.output_dir)
        if self.model not in self.colo.models:
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        saving.save_model(self.colo.models[self.model], folder, self._colo_writer_for(folder))
        if not self.args.should_save:
            return
        model, self.model = self.model, _Saved()
        try:
            with edits.overwriting(folder):
                super()._save(os.fspath(folder))  # the tokenizer and the arguments
        finally:
            self.model = model

    def _colo_writer_for(self, folder: str | Path) -> Writer | None:
        """During a checkpoint, a subclass may save a copy elsewhere too."""
        is_in_draft = self._colo_staging is not None and Path(folder).is_relative_to(self._colo_staging)
        return self._colo_writer if is_in_draft else None

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._colo_staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._colo_staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    @functools.wraps(Trainer.push_to_hub)
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        background.join()  # or it would upload half of a draft
        return super().push_to_hub(*args, **kwargs)

    @contextmanager
    def _colo_saving(self) -> Iterator[None]:
        """Around `train`. One that raises still finishes its last checkpoint."""
        self._colo_has_warned = False
        try:
            yield
        finally:
            background.join()
            self._colo_unannounced = None
            self.colo.snapshot = Snapshot()
            edits.accept()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if not self.colo.given.async_save:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        world = self.colo.ensure_mesh().world
        if self._colo_unannounced and not world.any(background.is_running(), "whether the checkpoint is written"):
            self._colo_finish_save()

        def hold_on_save(call_event: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
            is_early = event == "on_save" and self._colo_unannounced is not None
            return self.control if is_early else call_event(event, *args, **kwargs)

        with Patches() as patches:
            patches.set(self, "_colo_may_save_async", True)
            patches.wrap(self.callback_handler, "call_event", hold_on_save)
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _colo_finish_save(self) -> None:
        """Wait for the background write, and then tell the callbacks of it. Every rank calls it."""
        state, self._colo_unannounced = self._colo_unannounced, None
        background.wait()
        if state is not None:
            # The ranks have agreed on what else this step does, so the callbacks can only end the epoch or the run.
            control = self.callback_handler.on_save(self.args, state, copy.copy(self.control))
            stops = [control.should_training_stop, control.should_epoch_stop]
            stops = self.colo.ensure_mesh().world.all_reduce_max(stops, "what follows on_save")
            self.control.should_training_stop, self.control.should_epoch_stop = map(bool, stops)

    def _colo_accept_edits(self) -> None:
        """Once every rank has been through `on_save`."""
        if self._colo_unannounced is None:
            edits.accept()

    def _colo_choose_writer(self) -> Writer:
        if not (self._colo_may_save_async and self.control.should_save):
            return Writer()
        everyone = self.colo.ensure_mesh().world.all_gather_object(reasons_to_block(self), "how to save")
        if not any(everyone):
            return self.colo.snapshot_writer()
        if self.is_world_process_zero() and not self._colo_has_warned:
            reasons = dict.fromkeys(reason for theirs in everyone for reason in theirs)
            logger.warning("\n  ".join(["[colo] Despite async_save, training waits for each checkpoint:", *reasons]))
        self._colo_has_warned = True
        return Writer()

    def _save_checkpoint(self, model: Any, trial: Any, **kwargs: Any) -> None:
        self._colo_finish_save()
        run, state = Path(self._get_output_dir(trial)), self.state
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
        has_best = bool(state.best_global_step) and (best == folder or best.exists())
        protected = best if has_best else Path(state.best_model_checkpoint or folder)
        rotate = functools.partial(_rotate, folder.absolute(), protected.absolute(), self.args.save_total_limit)
        writer = self._colo_choose_writer()
        with writing_checkpoint(folder, self.colo.ensure_mesh().world, writer, rotate) as draft, Patches() as patches:
            patches.set(self, "_colo_staging", draft.parent)
            patches.set(self, "_colo_writer", writer)
            if self.args.should_save:
                _adopt_early_files(folder, draft)
            super()._save_checkpoint(model, trial, **kwargs)
            if has_best:
                state.best_model_checkpoint = os.fspath(best)
                if self.args.should_save:
                    state.save_to_json(os.fspath(draft / TRAINER_STATE_NAME))
        if isinstance(writer, SnapshotWriter):
            self._colo_unannounced = copy.copy(state)
            self._colo_unannounced.log_history = list(state.log_history)
        elif self.args.push_to_hub:
            self._push_from_checkpoint(os.fspath(folder))

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        self._colo_finish_save()
        self._colo_accept_edits()
        best = self.state.best_model_checkpoint
        if self.args.should_save and best and self.args.save_total_limit == 1:
            # The stock method would delete these file by file, and a kill would leave the newest one torn.
            for folder in map(Path, sort_checkpoints(self._get_output_dir(trial))):
                if not folder.samefile(best):
                    folders.discard(folder)
        return super()._finalize_training(trial, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        about = {"global_batch": self.get_total_train_batch_size(self.args)}
        OptimizerCheckpoint(self.optimizer.sharded).save(
            Path(output_dir), about, writer=self._colo_writer_for(output_dir)
        )
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder, world = Path(resume_from_checkpoint), self.colo.ensure_mesh().world
        with world.failing_together(f"opening {folder}"):
            state = files.read_json(folder / TRAINER_STATE_NAME)
        steps = world.all_gather_object(state.get("global_step"), "the step to resume from")
        if len(set(steps)) > 1:
            raise files.CheckpointError(f"The ranks found different checkpoints, of steps {steps}. Share one folder.")
        is_slim = world.broadcast_object(_holds_only_the_model(folder), "what the checkpoint holds")
        checksums.verify(folder, world, only=_MODEL_FILES if is_slim else ".*", advice=_WEIGHTS_ALONE)
        self.accelerator.prepare_model(self.model)
        saving.load_model(self.colo.models[self.model], folder)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """A job that is killed after its last checkpoint has no step left, but the stock loop would take one."""
        if self.state.global_step < self.state.max_steps:
            return super()._run_epoch(*args, **kwargs)
        self.control.should_training_stop = True

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The loss scale came with the optimizer's state."""

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        background.wait()
        checksums.verify(folder, self.colo.ensure_mesh().world, only=_WEIGHT_FILES)
        saving.load_model(self.colo.models[self.model], folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder, gradients = Path(checkpoint), self.colo.ensure_engine().gradients
        if _holds_only_the_model(folder):
            if self.is_world_process_zero():
                logger.warning(
                    f"[colo] {folder} holds only the model (save_only_model). As on the stock Trainer, the step count "
                    "and the data go on, and the optimizer and the learning-rate schedule start afresh."
                )
            return
        about = OptimizerCheckpoint(self.optimizer.sharded).load(folder, OPTIMIZER_NAME)
        self.lr_scheduler.load_state_dict(files.read_torch(folder / SCHEDULER_NAME))
        self._colo_num_saved_ranks = about.get("num_ranks")
        if gradients.loss_scale and (folder / SCALER_NAME).exists():
            gradients.loss_scale = LossScale.from_torch(files.read_torch(folder / SCALER_NAME))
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

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock method skips a missing file in silence. On another number of ranks, all take the first one's."""
        if checkpoint is None or _holds_only_the_model(Path(checkpoint)):
            return
        folder, world = Path(checkpoint), self.colo.ensure_mesh().world
        num_saved = self._colo_num_saved_ranks or max(len(list(folder.glob("rng_state_*.pth"))), 1)
        path = folder / _rng_name(world.index if num_saved == world.size else 0, num_saved)
        with world.failing_together(f"opening {folder}"), safe_globals():
            files.read_torch(path)
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copyfile(path, Path(scratch, _rng_name(self.args.process_index, self.args.world_size)))
            super()._load_rng_state(scratch)

    def _save_rng_state(self, output_dir: str) -> None:
        """The stock method names the file by the replica, whose ranks each have a state of their own."""
        world = self.colo.ensure_mesh().world
        with world.failing_together(f"writing {output_dir}"), tempfile.TemporaryDirectory(dir=output_dir) as scratch:
            super()._save_rng_state(scratch)
            (path,) = Path(scratch).iterdir()
            path.rename(Path(output_dir, _rng_name(world.index, world.size)))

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
