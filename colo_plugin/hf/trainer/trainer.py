"""What a `Trainer` does differently under the plugin. Each override extends the stock method; none copies it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from colo_plugin.comm.dims import layout_problems
from colo_plugin.config import refuse
from colo_plugin.hf.accelerator import batches
from colo_plugin.hf.accelerator.accelerator import connect_cpu_ranks, rival_problems
from colo_plugin.hf.models.structure import model_problems
from colo_plugin.hf.planning import TrainerDriver
from colo_plugin.hf.session import DrivenPlugin, Session, launched_processes
from colo_plugin.hf.trainer import trl_support
from colo_plugin.hf.trainer.announcement import announce
from colo_plugin.hf.trainer.memory_callback import MemoryCallback
from colo_plugin.hf.trainer.runs import Runs
from colo_plugin.hf.trainer.stop_signal import StopSignal

logger = logging.getLogger("colo_plugin")
_SHARED_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


def _argument_problems(args: Any, splits_model: bool) -> Iterator[str]:
    unsupported = {
        "use_liger_kernel": "the plugin's own fused head and loss replace it",
        "bf16_full_eval": "use bf16=True, or load the model in bf16",
        "fp16_full_eval": "use fp16=True, or load the model in fp16",
        "auto_find_batch_size": "`colo plan` tells what fits",
        "save_on_each_node": "use a folder that all machines share",
        "sync_ref_model": "it reads sharded weights outside their modules",
        "activation_offloading": "use gradient checkpointing",
    }
    for name, fix in unsupported.items():
        if getattr(args, name, False):
            yield f"{name}=True is not supported: {fix}."
    if args.n_gpu > 1:
        yield f"One process sees {args.n_gpu} GPUs. Launch one rank a GPU, or set CUDA_VISIBLE_DEVICES to one."
    if splits_model and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance' gives each rank its own batch. Use 'group_by_length'."


class ColoTrainer(Runs, Trainer):
    """Mixed into a Trainer that uses the plugin, just above the library's class, so a subclass's methods run first."""

    _colo_is_mixin = True
    _colo_plugin: Any

    def _colo_before_init(self, args: Any, kwargs: dict[str, Any]) -> None:
        was_reset, given = connect_cpu_ranks(), (*args, *kwargs.values())
        for arguments in (value for value in given if isinstance(value, TrainingArguments)):
            if was_reset:
                vars(arguments).pop("_setup_devices", None)
                _ = arguments.device
            trl_support.keep_loading_off_the_device(arguments, any(isinstance(value, str) for value in given))
        self._colo_microbatches: list[tuple[Any, Any]] = []
        self._colo_logs_together = False

    def create_accelerator_and_postprocess(self) -> None:
        plugin = self._colo_plugin
        if rivals := rival_problems(lambda key: getattr(self.args, key, None)):
            refuse(plugin._problems + layout_problems(plugin._settings, launched_processes()) + rivals)
        super().create_accelerator_and_postprocess()
        self.colo: Session = self.accelerator.colo

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        plugin = DrivenPlugin(self._colo_plugin, TrainerDriver(self))
        return super()._build_accelerator_args(**kwargs) | {"plugins": [plugin]}

    def _colo_after_init(self) -> None:
        settings = self.colo.settings
        own = _argument_problems(self.args, settings.splits_model)
        refuse([*self.colo.problems(), *own, *model_problems(self.model, settings)])
        self._colo_memory = MemoryCallback(self.colo)
        self._colo_signal = StopSignal()
        self.add_callback(self._colo_memory)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Each rank later moves only its own part."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        announce(self.colo, self.model, self.args, self.get_total_train_batch_size(self.args))
        return prepared

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.colo.ensure_mesh().replica.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Trainer sums this over all ranks."""
        return self._colo_memory.count_tokens(self.model, inputs) / self.colo.ensure_mesh().replica.size

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(epoch_iterator, batches.SharedBatches):
            epoch_iterator = batches.SharedBatches(epoch_iterator, self.colo.ensure_mesh().replica, self.args.device)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """A pipeline needs all of a step's microbatches, so it waits for the last and then returns their whole loss."""
        stock_step, accelerator = super().training_step, self.accelerator
        if not self.colo.ensure_engine().pipeline:
            return stock_step(model, inputs, num_items_in_batch)
        self._colo_microbatches.append((inputs, num_items_in_batch))
        if not accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        microbatches, self._colo_microbatches = self._colo_microbatches, []

        def loss_of(index: int) -> torch.Tensor:
            accelerator.colo_captured = []
            try:
                stock_step(model, *microbatches[index])
                return accelerator.colo_captured[0]
            finally:
                accelerator.colo_captured = None

        return self.colo.ensure_engine().run_pipeline(
            loss_of, [batches.signature_of(batch) for batch, _ in microbatches]
        )

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.accelerator.prepare_model(self.model, evaluation_mode=True)
        engine = self.colo.ensure_engine()
        wants_loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        with engine.mesh.watchdog.watching(), engine.context.using(wants_loss_only=wants_loss_only):
            return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **kwargs)

    def compute_loss_context_manager(self) -> Any:
        stack = super().compute_loss_context_manager()
        if self.colo.models:
            stack.enter_context(self.colo.ensure_engine().device.scoring())
        return stack

    def _colo_agree_on_control(self) -> bool:
        """A callback may decide on one rank only. Returns whether any rank was told to stop by a signal."""
        flags = [self._colo_signal.is_set, *(getattr(self.control, name) for name in _SHARED_DECISIONS)]
        is_signalled, *decisions = map(
            bool, self.colo.ensure_mesh().world.all_reduce_max(flags, "what follows this step")
        )
        for name, decision in zip(_SHARED_DECISIONS, decisions, strict=True):
            setattr(self.control, name, decision)
        return is_signalled

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        is_signalled = self._colo_agree_on_control()
        if is_signalled:
            self.control.should_save, self.control.should_evaluate = True, False
        self._colo_logs_together = True
        try:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self._colo_logs_together = False
        if is_signalled:
            logger.warning(f"[colo] Saved step {self.state.global_step} after SIGTERM. Exiting.")
            raise SystemExit(StopSignal.EXIT_STATUS)
        self._colo_agree_on_control()

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        is_step_log = self._colo_logs_together and "loss" in logs
        # Every rank writes these logs; a script's own calls may come from one rank only.
        if is_step_log or any(key.endswith("_runtime") for key in logs):
            self._colo_logs_together, pp = False, self.colo.ensure_mesh().pp
            # Only the last stage ran the whole loss function, so only it has a subclass's metrics.
            last = dict(pp.broadcast_object(logs, "the last stage's logs", pp.size - 1))
            logs.clear()
            logs.update(last | (self._colo_memory.headline() if is_step_log else {}))
        super().log(logs, *args, **kwargs)
