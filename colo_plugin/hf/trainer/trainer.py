"""What a `Trainer` does differently under the plugin. Each override extends the stock method; none copies it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from colo_plugin.comm.connections import world_group
from colo_plugin.comm.dims import layout_problems
from colo_plugin.comm.world_calls import WorldCalls
from colo_plugin.compiled import requests
from colo_plugin.config import refuse
from colo_plugin.hf.accelerator import batches
from colo_plugin.hf.accelerator.accelerator import connect_cpu_ranks, rival_problems
from colo_plugin.hf.accelerator.data_check import check_loader, source_of, stream_of
from colo_plugin.hf.accelerator.streams import is_dealt
from colo_plugin.hf.arguments import counting_ranks, hand_over
from colo_plugin.hf.models.structure import model_problems
from colo_plugin.hf.planning import TrainerDriver
from colo_plugin.hf.session import DrivenPlugin, Session, launched_processes
from colo_plugin.hf.trainer import liger, online, trl_support
from colo_plugin.hf.trainer.announcement import announce
from colo_plugin.hf.trainer.isolation import isolation_problems
from colo_plugin.hf.trainer.memory_callback import MemoryCallback, printing_briefly
from colo_plugin.hf.trainer.runs import Runs
from colo_plugin.hf.trainer.stop_signal import StopSignal
from colo_plugin.hf.trainer.stream_position import StreamPosition
from colo_plugin.hf.trainer.weight_sync import SyncsWholeWeights
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
_SHARED_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_SCHEDULE = (
    "max_steps", "num_train_epochs", "gradient_accumulation_steps", "learning_rate", "lr_scheduler_type",
    "lr_scheduler_kwargs", "warmup_steps", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
    "max_grad_norm",
)  # fmt: skip


def _argument_problems(args: Any, splits_model: bool) -> Iterator[str]:
    unsupported = {
        "bf16_full_eval": "use bf16=True, or load the model in bf16",
        "fp16_full_eval": "use fp16=True, or load the model in fp16",
        "auto_find_batch_size": "`colo plan` tells what fits",
        "save_on_each_node": "use a folder that all machines share",
    }
    for name, fix in unsupported.items():
        if getattr(args, name, False):
            yield f"{name}=True is not supported: {fix}."
    if args.n_gpu > 1:
        yield f"One process sees {args.n_gpu} GPUs. Launch one rank a GPU, or set CUDA_VISIBLE_DEVICES to one."
    if splits_model and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance' gives each rank its own batch. Use 'group_by_length'."


class ColoTrainer(trl_support.OffloadsActivations, SyncsWholeWeights, StreamPosition, Runs, Trainer):
    """Mixed into a Trainer that uses the plugin, just above the library's class, so a subclass's methods run first."""

    _colo_is_mixin = True
    _colo_plugin: Any
    _colo_evaluates_stream = False
    _colo_is_between_steps = False

    def _colo_before_init(self, args: Any, kwargs: dict[str, Any]) -> None:
        was_reset, given = connect_cpu_ranks(), (*args, *kwargs.values())
        for arguments in (value for value in given if isinstance(value, TrainingArguments)):
            if was_reset:
                vars(arguments).pop("_setup_devices", None)
                _ = arguments.device
            liger.stand_in(arguments)
            trl_support.keep_loading_off_the_device(arguments, any(isinstance(value, str) for value in given))
        self._colo_microbatches: list[tuple[Any, Any]] = []
        self._colo_headline: dict[str, float] | None = None  # for the next log, which every rank writes
        self._colo_stream: Any = None
        hand_over(self, given, self._colo_plugin._settings)

    def create_accelerator_and_postprocess(self) -> None:
        plugin = self._colo_plugin = trl_support.with_offloading(self._colo_plugin, self.args)
        hand_over(self, [self.args], plugin._settings)  # a subclass, or Trainer itself, may have made others
        liger.stand_in(self.args)
        if rivals := rival_problems(lambda key: getattr(self.args, key, None)):
            refuse(plugin._problems + layout_problems(plugin._settings, launched_processes()) + rivals)
        super().create_accelerator_and_postprocess()
        self.colo: Session = self.accelerator.colo

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        plugin = DrivenPlugin(self._colo_plugin, TrainerDriver(self))
        return super()._build_accelerator_args(**kwargs) | {"plugins": [plugin]}

    def _colo_after_init(self) -> None:
        self.model = self.model_wrapped = requests.plain(self.model)
        self._colo_take_over_offloading()
        settings = self.colo.settings
        own = _argument_problems(self.args, settings.splits_model)
        refuse([*self.colo.problems(), *own, *online.problems(self, settings), *model_problems(self.model, settings)])
        # Every rank is here. A later call may come from one rank only, and must find the connections that tell.
        self._colo_world = world_group(self.colo.device, self.colo.driver.timeout)
        self._colo_memory = MemoryCallback(self.colo)
        self._colo_signal = StopSignal()
        self.add_callback(self._colo_memory)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Each rank later moves only its own part."""

    def is_world_process_zero(self) -> bool:
        with counting_ranks():
            return super().is_world_process_zero()

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        """One rank picks each trial, and sends it to all the others."""
        with counting_ranks():
            return super().hyperparameter_search(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with counting_ranks(False):
            return super()._inner_training_loop(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any, **kwargs: Any) -> Any:
        schedule = {name: getattr(args, name) for name in _SCHEDULE}
        mesh = self.colo.ensure_mesh()
        check_loader(dataloader, mesh, schedule)
        batches.share_random_state(mesh.replica, args.device)
        self._colo_stream = stream_of(dataloader)
        return super().set_initial_training_values(args, dataloader, *rest, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, *args, **kwargs)
        refuse(isolation_problems(self, source_of(train_dataloader)))
        announce(self.colo, self.model, self.args, self.get_total_train_batch_size(self.args))
        return prepared

    def get_total_train_batch_size(self, args: Any) -> int:
        replica = self.colo.ensure_mesh().replica
        with counting_ranks():
            return super().get_total_train_batch_size(args) // replica.size

    def floating_point_ops(self, inputs: Any) -> float:
        """Trainer sums this over all ranks."""
        return self._colo_memory.count_tokens(self.model, inputs) / self.colo.ensure_mesh().replica.size

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(epoch_iterator, batches.SharedBatches):
            stream, self._colo_stream = self._colo_stream, None
            replica = self.colo.ensure_mesh().replica
            epoch_iterator = batches.SharedBatches(epoch_iterator, replica, self.args.device, stream)
        if getattr(super().get_batch_samples, "__func__", None) is Trainer.get_batch_samples:  # it takes that many
            epoch_iterator.read_ahead(num_batches)
        with Patches() as patches:
            patches.set(self, "_colo_is_between_steps", True)
            return super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """A stream's last round holds a short batch and repeats. So in evaluation each batch's loss is its own mean."""
        if self._colo_is_between_steps:  # no rank can be waiting for a weight, so the host has nothing to agree on
            gather = functools.partial(batches.gather_equal_rows, dp=self.colo.ensure_mesh().batch)
            with Patches() as patches:
                patches.set(self.accelerator, "gather", gather)
                return super()._get_num_items_in_batch(*args, **kwargs)
        if not (self._colo_evaluates_stream and self.args.average_tokens_across_devices):
            return super()._get_num_items_in_batch(*args, **kwargs)
        with Patches() as patches:
            patches.set(self.args, "average_tokens_across_devices", False)
            num_own = super()._get_num_items_in_batch(*args, **kwargs)
        return None if num_own is None else num_own * self.accelerator.num_processes

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """A pipeline needs all of a step's microbatches, so it waits for the last and then returns their whole loss."""
        stock_step, accelerator = super().training_step, self.accelerator
        engine = self.colo.ensure_engine()
        if not engine.pipeline:
            with engine.mesh.world_calls.watching(stages_are_apart=False):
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

        with engine.mesh.world_calls.watching(stages_are_apart=True):
            return engine.run_pipeline(loss_of, [batches.signature_of(batch) for batch, _ in microbatches])

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        mesh = self.colo.ensure_mesh()
        mesh.world.require_all("evaluate or predict")
        check_loader(dataloader, mesh, {}, only_warns=self.state.global_step > 0)  # a refusal would lose the training
        WorldCalls.stop_any()
        self.accelerator.prepare_model(self.model, evaluation_mode=True)
        engine = self.colo.ensure_engine()
        wants_loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        with (
            mesh.watchdog.watching(),
            counting_ranks(False),
            engine.context.using(wants_loss_only=wants_loss_only),
            Patches() as patches,
        ):
            patches.set(self, "_colo_evaluates_stream", is_dealt(dataloader))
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
        runs_callbacks = self.control.should_log or self.control.should_evaluate or self.control.should_save
        will_log = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        with self._colo_logging_together(self._colo_memory.headline() if will_log else None):
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_signalled:
            self._colo_finish_save()
            logger.warning(f"[colo] Saved step {self.state.global_step} after SIGTERM. Exiting.")
            raise SystemExit(StopSignal.EXIT_STATUS)
        if runs_callbacks:
            self._colo_agree_on_control()
        self._colo_accept_edits()

    @contextmanager
    def _colo_logging_together(self, headline: dict[str, float] | None) -> Iterator[None]:
        self._colo_headline = headline
        try:
            yield
        finally:
            self._colo_headline = None

    @functools.wraps(Trainer.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._colo_logging_together({}), counting_ranks(False):
            return super().evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self._colo_logging_together({}):
            return super()._finalize_training(*args, **kwargs)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Any log but the stock Trainer's own may come from one rank only, and needs no other."""
        if self._colo_headline is not None and ("loss" in logs or any(key.endswith("_runtime") for key in logs)):
            headline, self._colo_headline = self._colo_headline, None
            # Only the last stage ran the whole loss function, so only it has a subclass's metrics.
            pp = self.colo.ensure_mesh().pp
            last = dict(pp.broadcast_object(logs, "the last stage's logs", pp.size - 1))
            logs.clear()
            logs.update(last | headline)
        with printing_briefly(self.callback_handler.callbacks):
            super().log(logs, *args, **kwargs)
