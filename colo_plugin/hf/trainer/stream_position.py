"""Saves and restores the place in a sharded stream, so that a resumed run need not tokenize its way back there."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer

from colo_plugin.checkpoint import files
from colo_plugin.hf.accelerator.sharded_streams import ShardedStream, sharded_stream_of
from colo_plugin.hf.session import Session
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
FILE_NAME = "colo_stream.json"
VERSION = 1
_START_AFRESH = "or pass ignore_data_skip=True to read the data from its start"


class StreamPosition(Trainer):
    """The part of the Trainer's mixin for a training stream that divides itself."""

    _colo_is_mixin = True
    colo: Session
    _colo_sharded_stream: ShardedStream | None = None
    _colo_stream_is_restored = False

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The first loader that it prepares is the training one, also if a subclass makes that."""
        with Patches() as patches:
            patches.set(self.accelerator, "colo_prepares_training", True)
            return super()._inner_training_loop(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any, **kwargs: Any) -> Any:
        self.accelerator.colo_prepares_training = False
        self._colo_sharded_stream = sharded_stream_of(dataloader)
        self._colo_stream_is_restored = False
        return super().set_initial_training_values(args, dataloader, *rest, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._colo_sharded_stream is not None:
            state = self._colo_sharded_stream.state()
            if self.args.should_save:
                files.write_json(Path(output_dir, FILE_NAME), {"version": VERSION, **state})

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self.args.ignore_data_skip:
            return
        path, stream = Path(checkpoint, FILE_NAME), self._colo_sharded_stream
        with self.colo.ensure_mesh().world.failing_together(f"opening {path}"):
            if path.exists():
                _restore(stream, path)
                self._colo_stream_is_restored = True
            elif stream is not None and self.is_world_process_zero():
                logger.warning(
                    f"[colo] {checkpoint} has no {FILE_NAME}, so the stream is tokenized again up to this step. That "
                    "reaches the same row only with the same stream, replicas, workers and batch size."
                )

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        with Patches() as patches:
            if self._colo_stream_is_restored:
                patches.set(transformers.trainer, "skip_first_batches", lambda loader, num_batches: loader)
            return super()._run_epoch(*args, **kwargs)


def _restore(stream: ShardedStream | None, path: Path) -> None:
    saved = files.read_json(path)
    if stream is None:
        raise files.CheckpointError(f"{path} is from a streamed run. Pass --streaming again, {_START_AFRESH}.")
    if saved.get("version") != VERSION:
        raise files.CheckpointError(f"{path} has version {saved.get('version')}. Upgrade colo_plugin, {_START_AFRESH}.")
    try:
        stream.restore(saved)
    except ValueError as error:
        raise files.CheckpointError(f"{path}: {error}. Restore them, {_START_AFRESH}.") from error
