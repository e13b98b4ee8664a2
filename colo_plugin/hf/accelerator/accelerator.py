"""What an `Accelerator` does differently under the plugin."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, DynamoBackend
from torch import nn

from colo_plugin.checkpoint import background
from colo_plugin.comm.dims import layout_problems
from colo_plugin.compiled import requests
from colo_plugin.compiled.layers import compiler_of
from colo_plugin.config import refuse
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.optimizer import ShardedOptimizer
from colo_plugin.hf.accelerator import batches, ddp, loop_state, loop_watch, optimizers
from colo_plugin.hf.accelerator.loop_signal import LoopSignal
from colo_plugin.hf.accelerator.replicas import ReplicasAsProcesses
from colo_plugin.hf.accelerator.stepping import ColoOptimizer, ColoScheduler
from colo_plugin.hf.models import saving
from colo_plugin.hf.planning import LoopDriver
from colo_plugin.hf.session import DrivenPlugin, MixedPrecision, Session, launched_processes
from colo_plugin.hf.sharing import holders_within, sharded_form
from colo_plugin.params.patches import Patches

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


def _as_list(parameters: Iterable[torch.Tensor] | torch.Tensor) -> list[torch.Tensor]:
    return [parameters] if torch.is_tensor(parameters) else list(parameters)


class ColoAccelerator(ReplicasAsProcesses):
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
        self.colo_signal = LoopSignal(self)
        if not is_driven:
            refuse(self.colo.problems())

    def _colo_problems(self) -> Iterator[str]:
        if self.mixed_precision == "fp8":
            yield "fp8 training is not supported. Use bf16."
        if self.parallelism_config is not None:
            yield "parallelism_config and ColoPlugin both shard the model. Remove the former."

    def _colo_compile_request(self) -> requests.Request | None:
        dynamo = self.state.dynamo_plugin
        return None if dynamo.backend == DynamoBackend.NO else requests.request_from(**dynamo.to_kwargs())

    def _colo_take_precision(self) -> MixedPrecision:
        """The plugin scales the loss itself, so that all ranks skip the same steps."""
        scaler, self.scaler = self.scaler, None  # type: ignore[has-type]
        loss_scale = LossScale.from_torch(scaler.state_dict()) if scaler and scaler.is_enabled() else None
        if self.mixed_precision == "fp16" and loss_scale is None:
            loss_scale = LossScale()
        return MixedPrecision(_AUTOCAST_DTYPES.get(self.mixed_precision), loss_scale)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for model in (arg for arg in args if isinstance(arg, nn.Module)):
            self.prepare_model(model)  # before the loaders and the optimizer, which need the layout
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        given, model = model, requests.plain(ddp.unwrap(requests.unwrapped(model)))
        stock_wraps = self.distributed_type != DistributedType.NO and not evaluation_mode
        if stock_wraps:
            refuse(ddp.handler_problems(self.ddp_handler))
        if not self.colo.claim(model):
            if evaluation_mode and not (self.colo.driver.trains(model) or self.colo.driver.trains(given)):
                model.requires_grad_(False)
            sharded = self.colo.shard(model)
            for name in ("forward", "_original_forward") if self.native_amp else ():
                sharded.patches.set(model, name, model.forward)  # so that gather_model undoes the autocast wrapper
            with Patches() as patches:
                patches.set(self.state.dynamo_plugin, "backend", DynamoBackend.NO)  # it would compile the whole model
                super().prepare_model(model, device_placement=False, evaluation_mode=True)
        if model in self.colo.models:
            compiler_of(model).set_default(self._colo_compile_request())
        if stock_wraps:
            buffers = self.colo.ensure_engine().buffers
            buffers.follow_first_replica = getattr(self.ddp_handler, "broadcast_buffers", True)
        if not isinstance(self._colo_plugin, DrivenPlugin):
            loop_watch.start(self.colo.ensure_mesh().watchdog)
        if model not in self._models:
            self._models.append(model)
        return ddp.wrap(model, self.colo.unsynced) if stock_wraps else given

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return super().unwrap_model(ddp.unwrap(model), *args, **kwargs)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> ColoOptimizer:
        engine = self.colo.ensure_engine()
        if not isinstance(optimizer, ColoOptimizer):
            if not isinstance(self._colo_plugin, DrivenPlugin):
                self.colo_signal.follow(optimizer)
            optimizer = ColoOptimizer(optimizer, engine)
        elif optimizer.sharded.engine is not engine or optimizers.is_stale(optimizer):
            optimizer.sharded = ShardedOptimizer(optimizer.optimizer, engine)  # it cuts the old state anew
        optimizers.check_steps(optimizer, self.colo)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:
            self._schedulers[-1] = prepared = ColoScheduler(prepared, self.num_processes)
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        if not isinstance(self._colo_plugin, DrivenPlugin):  # a Trainer calls it before each run, and keeps its models
            self.colo.let_go()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        background.wait()
        loop_watch.stop()
        super().end_training()

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        engine = self.colo.engine
        with super().accumulate(*models), engine.device.scoring() if engine else nullcontext():
            yield

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        if not (self.even_batches if even_batches is None else even_batches) and self.num_processes > 1:
            refuse(["join_uneven_inputs cannot stand in for a replica that has run out of batches. Keep even_batches."])
        yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if not self.colo.models and any(map(optimizers.is_stale, self._optimizers)):
            refuse([optimizers.MOVED_ON])
        loss = loss / self.gradient_accumulation_steps
        if self.colo_captured is not None:
            self.colo_captured.append(loss)
        else:
            self.colo.ensure_engine().backward(loss, self.sync_gradients and not self.colo.unsynced, **kwargs)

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

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return self.colo.ensure_engine().gradients.clip(_as_list(parameters), float(max_norm), float(norm_type))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.colo.ensure_engine().gradients.clamp(_as_list(parameters), clip_value)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, torch.Tensor] | None:
        """Whole, on the main process's host. Every rank calls it."""
        sharded = sharded_form(model)
        return saving.whole_state_dict(sharded) if sharded else super().get_state_dict(model, unwrap)

    def save_model(
        self, model: nn.Module, save_directory: str | Path, max_shard_size: int | str = "5GB", **_: Any
    ) -> None:
        if sharded := sharded_form(model):
            saving.save_weights(sharded, Path(save_directory), max_shard_size)
        elif not hasattr(model, "save_pretrained") or holders_within(model):
            super().save_model(model, save_directory, max_shard_size)
        elif self.is_main_process:
            model.save_pretrained(save_directory, max_shard_size=max_shard_size)  # type: ignore[operator]

    def save_state(self, output_dir: str | None = None, **kwargs: Any) -> str:
        return loop_state.save(
            self, output_dir, lambda folder: super(ColoAccelerator, self).save_state(folder, **kwargs)
        )

    def wait_for_save(self) -> None:
        """With async_save, wait until the last `save_state` is on disk, or raise its failure. Any rank may call it."""
        background.wait()

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        loop_state.load(
            self,
            lambda: super(ColoAccelerator, self).load_state(input_dir, *args, **kwargs),
            kwargs.get("strict", True),
        )
