"""One rank's part in a check: load the small copy as a user's script does, and train it for two steps."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import GradScalerKwargs
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import colo_plugin.hf.trainer.trainer  # noqa: F401  (once, before any fork)
from colo_plugin.check.rows import Row, collate
from colo_plugin.check.verdict import Trained
from colo_plugin.context_parallel.layers import gathered_in_layers
from colo_plugin.hf.plugin import ColoPlugin, gather_model, lazy_loading
from colo_plugin.tensor_parallel.region import Mode

NUM_STEPS = 2
ROWS_A_MICROBATCH = 2
LEARNING_RATE = 0.05
# A usual update vanishes when it is rounded into a bf16 weight. One that dwarfs the weight keeps its digits.
MAGNIFIED_LEARNING_RATE = 1e4
LOSS_SCALE = 128.0  # from the usual 65,536, both steps could overflow and be skipped


@dataclass(frozen=True)
class Task:
    """What all the runs of one check share."""

    model_class: Any
    model_folder: Path
    rows: list[Row]
    on_gpus: bool
    magnifies_last_step: bool


def weights_dtype(dtype: torch.dtype) -> torch.dtype:
    """As in the recipes, fp16 is mixed precision over fp32 weights."""
    return torch.float32 if dtype == torch.float16 else dtype


def count_replicas(num_ranks: int, settings: dict[str, Any]) -> int:
    return num_ranks // math.prod(settings.get(f"{axis}_degree", 1) for axis in ("tp", "pp", "cp"))


def train(task: Task, dtype: torch.dtype, num_ranks: int, settings: dict[str, Any] | None, folder: Path) -> Trained:
    """With no settings, it is the stock Trainer."""
    torch.set_num_threads(1)  # before the loading threads can race to rebuild the parent's pool
    num_microbatches = len(task.rows) // (NUM_STEPS * ROWS_A_MICROBATCH)
    offloads_activations = bool(settings and settings.get("offload_activations"))
    args = TrainingArguments(
        str(folder),
        use_cpu=not task.on_gpus,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16 and task.on_gpus,
        max_steps=NUM_STEPS,
        optim="sgd",  # its update is the gradient itself, with no scale that the optimizer could hide
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        per_device_train_batch_size=ROWS_A_MICROBATCH,
        gradient_accumulation_steps=num_microbatches // count_replicas(num_ranks, settings or {}),
        gradient_checkpointing=offloads_activations and task.model_class.supports_gradient_checkpointing,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    args._n_gpu = min(args.n_gpu, 1)
    torch.manual_seed(0)  # for any weight that the model does not save
    with nullcontext() if settings is None else lazy_loading():
        model = task.model_class.from_pretrained(task.model_folder, dtype=weights_dtype(dtype))
    plugins = {} if settings is None else {"plugins": [ColoPlugin(**settings)]}
    callbacks = [_MagnifyLastStep()] if task.magnifies_last_step else []
    kind = _Float16Trainer if dtype == torch.float16 else Trainer
    trainer = kind(model, args, data_collator=collate, train_dataset=task.rows, callbacks=callbacks, **plugins)
    trainer.train()
    num_held, num_gathered = (0, 0) if settings is None else _count_held_and_gathered(trainer, model)
    gathering_operations = () if settings is None else tuple(gathered_in_layers(model))
    return Trained(
        weights={name: weight.detach().cpu().float() for name, weight in gather_model(model).named_parameters()},
        grad_norms=[float(log["grad_norm"]) for log in trainer.state.log_history if "grad_norm" in log],
        num_held=num_held,
        num_gathered=num_gathered,
        gathering_operations=gathering_operations,
    )


def _count_held_and_gathered(trainer: Any, model: nn.Module) -> tuple[int, int]:
    sharded = trainer.colo.models[model]
    stored = [param.storage.stored(param) for param in sharded.params if param.storage is not None]
    return sum(stop - start for start, stop, _ in stored), sum(r.mode == Mode.GATHERED for r in sharded.probed)


class _MagnifyLastStep(TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == NUM_STEPS - 1:
            for group in kwargs["optimizer"].param_groups:
                group["lr"] = MAGNIFIED_LEARNING_RATE


class _Float16Trainer(Trainer):
    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        args = super()._build_accelerator_args(**kwargs)
        return args | {"kwargs_handlers": [*args.get("kwargs_handlers", ()), GradScalerKwargs(init_scale=LOSS_SCALE)]}

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        """accelerate autocasts to fp16 only on a GPU."""
        return torch.autocast("cpu", torch.float16) if self.args.use_cpu else nullcontext()
