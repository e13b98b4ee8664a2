"""What an `Accelerator` does differently under the plugin. To its user, each model replica looks like one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import recursively_apply
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from colo_plugin.comm.dims import BATCH, ParallelDims, layout_problems
from colo_plugin.config import Settings, refuse
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.hf.accelerator import batches, loop_state
from colo_plugin.hf.accelerator.stepping import ColoOptimizer, ColoScheduler
from colo_plugin.hf.models import saving
from colo_plugin.hf.planning import LoopDriver
from colo_plugin.hf.session import DrivenPlugin, MixedPrecision, Session, launched_processes

DEFAULT_TIMEOUT = timedelta(minutes=30)
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_RIVALS = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "megatron_lm": "Megatron-LM"}


def connect_cpu_ranks() -> bool:
    """Under torchrun with no GPU, accelerate settles on a world of one. Returns whether that had to be undone."""
    if launched_processes() == 1 or torch.cuda.is_available() or torch.distributed.is_initialized():
        return False
    os.environ["ACCELERATE_USE_CPU"] = "true"
    AcceleratorState._reset_state(reset_partial_state=True)
    return True


def rival_problems(is_asked_for: Callable[[str], Any]) -> list[str]:
    return [
        f"{name} and ColoPlugin both shard the model. Remove {name}'s settings; zero_stage and placement replace them."
        for key, name in _RIVALS.items()
        if is_asked_for(key) or os.environ.get(f"ACCELERATE_USE_{key.upper()}", "").lower() == "true"
    ]


def _adapter_problems(model: nn.Module) -> list[str]:
    """peft saves a learned prompt by running the model on one rank, under a name that no weight has."""
    return [
        f"{type(config).__name__} learns a prompt, which a sharded model cannot save. Use LoRA."
        for config in getattr(model, "peft_config", {}).values()
        if config.is_prompt_learning
    ]


class ColoAccelerator(Accelerator):
    """Mixed into an Accelerator that uses the plugin. Each override extends the stock method, or stands for it."""

    _colo_is_mixin = True
    _colo_plugin: Any
    colo: Session

    def _colo_before_init(self, args: Any, kwargs: dict[str, Any]) -> None:
        plugin = self._colo_plugin
        if rivals := rival_problems(lambda key: kwargs.get(f"{key}_plugin") or kwargs.get(f"{key}_plugins")):
            refuse(plugin._problems + layout_problems(plugin._settings, launched_processes()) + rivals)
        connect_cpu_ranks()

    def _colo_after_init(self) -> None:
        plugin = self._colo_plugin
        is_driven = isinstance(plugin, DrivenPlugin)
        timeout = getattr(self.init_handler, "timeout", None) or DEFAULT_TIMEOUT
        driver = plugin.driver if is_driven else LoopDriver(timeout)
        problems = [*plugin._problems, *self._colo_problems()]
        self.colo = Session(plugin._settings, problems, self.device, self._colo_take_precision(), driver)
        self.colo_captured: list[torch.Tensor] | None = None
        self.colo_loss_code: object = None
        if not is_driven:
            refuse(self.colo.problems())

    def _colo_problems(self) -> Iterator[str]:
        if self.mixed_precision == "fp8":
            yield "fp8 training is not supported. Use bf16."
        if self.state.dynamo_plugin.backend != "NO":
            yield "torch.compile cannot trace the plugin's layers. Turn it off."
        if self.parallelism_config is not None:
            yield "parallelism_config and ColoPlugin both shard the model. Remove the former."

    def _colo_take_precision(self) -> MixedPrecision:
        """The plugin scales the loss itself, so that all ranks skip the same steps."""
        scaler, self.scaler = self.scaler, None  # type: ignore[has-type]
        loss_scale = LossScale.from_torch(scaler.state_dict()) if scaler and scaler.is_enabled() else None
        if self.mixed_precision == "fp16" and loss_scale is None:
            loss_scale = LossScale()
        return MixedPrecision(_AUTOCAST_DTYPES.get(self.mixed_precision), loss_scale)

    def _colo_dims(self) -> ParallelDims:
        settings = self.colo.settings if hasattr(self, "colo") else Settings()
        return ParallelDims.of(settings, PartialState().num_processes)

    @property
    def num_processes(self) -> int:
        return self._colo_dims().dp

    @property
    def process_index(self) -> int:
        return self._colo_dims().index(PartialState().process_index, *BATCH)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for model in (arg for arg in args if isinstance(arg, nn.Module)):
            self.prepare_model(model)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if model not in self.colo.models:
            refuse(_adapter_problems(model))
            if evaluation_mode and not self.colo.driver.trains(model):
                model.requires_grad_(False)
            sharded = self.colo.shard(model)
            for name in ("forward", "_original_forward") if self.native_amp else ():
                sharded.patches.set(model, name, model.forward)  # so that gather_model undoes the autocast wrapper
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> ColoOptimizer:
        if not isinstance(optimizer, ColoOptimizer):
            optimizer = ColoOptimizer(optimizer, self.colo.ensure_engine())
        elif optimizer.sharded.engine is not self.colo.engine:
            refuse(["This optimizer belongs to a model that was gathered or replaced. Make a new optimizer."])
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:
            self._schedulers[-1] = prepared = ColoScheduler(prepared, self.num_processes)
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        mesh, config = self.colo.ensure_mesh(), self.dataloader_config  # type: ignore[has-type]
        is_new = not getattr(data_loader, "_is_accelerate_prepared", False)
        if is_new and isinstance(data_loader.dataset, IterableDataset) and mesh.batch.size > 1:
            data_loader = batches.with_counted_stream(data_loader)
        if not config.even_batches and mesh.batch.size > 1:
            refuse(["even_batches=False would leave some ranks waiting for a step that others skip. Remove it."])
        self.dataloader_config = replace(config, dispatch_batches=False)  # dispatching sends to the whole world
        try:
            return batches.share_batches(super().prepare_data_loader(data_loader, *args, **kwargs), mesh.replica)
        finally:
            self.dataloader_config = config

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return batches.share_batches(
            super().skip_first_batches(dataloader, num_batches), self.colo.ensure_mesh().replica
        )

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        engine = self.colo.engine
        with super().accumulate(*models), engine.device.scoring() if engine else nullcontext():
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        loss = loss / self.gradient_accumulation_steps
        if self.colo_captured is not None:
            self.colo_captured.append(loss)
        else:
            self.colo.ensure_engine().backward(loss, self.sync_gradients, **kwargs)

    def pipeline_step(self, loss_of: Callable[[Any], torch.Tensor], microbatches: Sequence[Any]) -> torch.Tensor:
        """Run one step's microbatches forward and backward, under any layout. The gradient is that of the sum of
        `loss_of(microbatch)`, and every rank of the replica gets that sum back."""
        engine, microbatches = self.colo.ensure_engine(), list(microbatches)
        if not microbatches:
            raise ValueError("pipeline_step needs at least one microbatch.")
        self.gradient_state._set_sync_gradients(True)
        if engine.pipeline:
            # Unlike a Trainer's, this function is a new one each step, and may cut its batches to another length.
            code = getattr(getattr(loss_of, "func", loss_of), "__code__", type(loss_of))
            engine.pipeline.forget(passes_too=code is not self.colo_loss_code)
            self.colo_loss_code = code
            signatures = list(map(batches.signature_of, microbatches))
            return engine.run_pipeline(lambda index: loss_of(microbatches[index]), signatures)
        losses = []
        for microbatch in microbatches:
            with engine.device.scoring():
                loss = loss_of(microbatch)
            losses.append(loss.detach())
            engine.backward(loss, is_last=len(losses) == len(microbatches))
        return torch.stack(losses).sum()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        self.colo.ensure_engine().gradients.shards()

    def _colo_params(self, parameters: Iterable[torch.Tensor] | torch.Tensor) -> set[Any]:
        return set(
            self.colo.ensure_engine().gradients.lookup([parameters] if torch.is_tensor(parameters) else parameters)
        )

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return self.colo.ensure_engine().gradients.clip(
            self._colo_params(parameters), float(max_norm), float(norm_type)
        )

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        for _, grad in self.colo.ensure_engine().gradients.shards(self._colo_params(parameters)):
            grad.clamp_(-clip_value, clip_value)

    def _colo_replicas(self) -> Any:
        if self.colo.models:
            self.colo.ensure_engine().store.finish_forward()  # a replica that reads its logits may still need a weight
        return self.colo.ensure_mesh().batch

    def gather(self, tensor: Any) -> Any:
        return batches.gather_rows(tensor, self._colo_replicas())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        state = self.gradient_state
        num_rows = (batches.rows_in_last_round(state.active_dataloader) if state.end_of_dataloader else 0) or None
        values = (
            input_data.values() if hasattr(input_data, "values") and not torch.is_tensor(input_data) else [input_data]
        )
        if not use_gather_object and all(map(torch.is_tensor, tree_leaves(list(values)))):
            return recursively_apply(lambda rows: rows[:num_rows], self.gather(input_data))
        replicas = self._colo_replicas().all_gather_object(input_data, "the objects to gather")
        return input_data if len(replicas) == 1 else [row for rows in replicas for row in rows][:num_rows]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def combine(value: torch.Tensor) -> torch.Tensor:
            everyone = self.gather(value.unsqueeze(0))
            if reduction == "max":
                return everyone.amax(0)
            return everyone.sum(0) / len(everyone) if reduction == "mean" else everyone.sum(0)

        return recursively_apply(combine, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return batches.pad_to_longest(tensor, self._colo_replicas(), dim, pad_index, pad_first)

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        batch = self.colo.ensure_mesh().batch
        replicas = SimpleNamespace(num_processes=batch.size, process_index=batch.index, device=self.device)
        return PartialState.split_between_processes(replicas, inputs, apply_padding)

    def check_trigger(self) -> bool:
        """Any one rank may have set it, not only a whole replica."""
        is_set, self.flag_tensor = bool(self.flag_tensor), None  # type: ignore[has-type]
        return bool(self.colo.ensure_mesh().world.all_reduce_max([is_set], "the trigger")[0])

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, torch.Tensor] | None:
        """Whole, on the main process's host. Every rank calls it."""
        return saving.whole_state_dict(self.colo.shard(model))

    def save_model(
        self, model: nn.Module, save_directory: str | Path, max_shard_size: int | str = "5GB", **_: Any
    ) -> None:
        saving.save_model(self.colo.shard(model), Path(save_directory), max_shard_size)

    def save_state(self, output_dir: str | None = None, **kwargs: Any) -> str:
        return loop_state.save(
            self, output_dir, lambda folder: super(ColoAccelerator, self).save_state(folder, **kwargs)
        )

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        loop_state.load(self, lambda: super(ColoAccelerator, self).load_state(input_dir, *args, **kwargs))
