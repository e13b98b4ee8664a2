"""Trains full-size jobs on the virtual GPU, which issues and charges every kernel and computes none of the large ones.

Import it before torch. Its times come from the cost model in tests/virtual_gpu/costs.py, so they do not depend on this
machine. One process stands for all the ranks of a pipeline stage, and so for the whole of a job with no pipeline.
"""

import os
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # as under `accelerate launch`
os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # the job's machines are all this one

from tests import virtual_gpu  # isort: skip

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.shapes import MODELS
from colo_plugin import ColoPlugin
from colo_plugin.check.forking import run_forked
from colo_plugin.planner.estimate import Estimate
from tests.virtual_gpu import state

GIB = 2**30
NUM_WARMUP_STEPS = 2
MOST_SECONDS = 3600


@dataclass(frozen=True)
class Job:
    """Training with AdamW under bf16 autocast, on rows that are labelled throughout."""

    settings: dict[str, Any] = field(default_factory=dict)  # of the plugin
    model: dict[str, Any] = field(default_factory=MODELS["Llama 3 8B"].copy)
    dtype: torch.dtype = torch.bfloat16  # of the weights
    lora_rank: int = 0
    machine: virtual_gpu.Machine = virtual_gpu.H100
    num_gpus: int = 8
    length: int = 8192
    microbatch: int = 1  # rows
    num_microbatches: int = 1
    recomputes: bool = True
    num_steps: int = NUM_WARMUP_STEPS + 1

    def build_model(self, device: str) -> torch.nn.Module:
        """With memory on `device`, but no values."""
        sizes = {"model_type": "llama"} | self.model
        config = AutoConfig.for_model(**sizes, max_position_embeddings=self.length, use_cache=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config).to(self.dtype)
            if self.lora_rank:
                from peft import LoraConfig, get_peft_model

                adapters = LoraConfig(task_type="CAUSAL_LM", r=self.lora_rank, target_modules="all-linear")
                model = get_peft_model(model, adapters)
        model.to_empty(device=device).tie_weights()
        return model

    def row(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(self.model["vocab_size"], (self.length,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


@dataclass(frozen=True)
class Result:
    """Of one rank, or of the job's worst rank in each respect."""

    step_seconds: float
    tokens_a_step: float  # for each GPU
    device_bytes: int
    host_bytes: int
    profile: Counter  # seconds a step by the kind of work, whether or not it overlapped
    estimate: Estimate | None = None  # the planner's

    @property
    def speed(self) -> float:
        """Tokens a second for each GPU."""
        return self.tokens_a_step / self.step_seconds


Train = Callable[[Job, Path], Result]  # runs in each process, with a scratch folder


class Recorder(TrainerCallback):
    """Reads the simulated clock after each step."""

    def __init__(self, num_warmup_steps: int = NUM_WARMUP_STEPS) -> None:
        self.num_warmup_steps = num_warmup_steps
        self.step_ends: list[float] = []
        self.warmup_profile: Counter = Counter()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # Until now every rank held the whole model, which the recipes leave in its files.
        virtual_gpu.accounts.peak_host = virtual_gpu.accounts.host

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step_ends.append(virtual_gpu.now())
        if len(self.step_ends) == self.num_warmup_steps:
            self.warmup_profile = virtual_gpu.run.seconds.copy()

    def result(self, tokens_a_step: float, estimate: Estimate | None = None) -> Result:
        num_timed = len(self.step_ends) - self.num_warmup_steps
        seconds = (self.step_ends[-1] - self.step_ends[self.num_warmup_steps - 1]) / num_timed
        spent = virtual_gpu.run.seconds - self.warmup_profile
        profile = Counter({kind: total / num_timed for kind, total in spent.items()})
        accounts = virtual_gpu.accounts
        return Result(seconds, tokens_a_step, accounts.peak_used, accounts.peak_host, profile, estimate)


class _Rows(torch.utils.data.Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return self.job.num_gpus * self.job.microbatch * self.job.num_microbatches * self.job.num_steps

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.job.row(index)


def _train_with_plugin(job: Job, folder: Path) -> Result:
    args = TrainingArguments(
        str(folder),
        bf16=True,
        max_steps=job.num_steps,
        per_device_train_batch_size=job.microbatch,
        gradient_accumulation_steps=job.num_microbatches,
        gradient_checkpointing=job.recomputes,
        save_strategy="no",
        report_to=[],
    )
    recorder = Recorder(min(NUM_WARMUP_STEPS, job.num_steps - 1))
    plugins = [ColoPlugin(**job.settings)]
    trainer = Trainer(job.build_model("cpu"), args, train_dataset=_Rows(job), callbacks=[recorder], plugins=plugins)
    trainer.train()
    num_tokens = trainer.get_total_train_batch_size(args) * job.length
    return recorder.result(num_tokens / job.num_gpus, trainer.colo.estimate)


def _run_rank(job: Job, train: Train, num_processes: int, folder: Path) -> Result:
    stands_for = job.num_gpus // num_processes
    per_machine = min(job.num_gpus, job.machine.gpus)
    if job.num_gpus > 1:
        rank = int(os.environ.get("RANK", 0)) * stands_for
        place = dict(RANK=rank, LOCAL_RANK=rank % per_machine, WORLD_SIZE=job.num_gpus, LOCAL_WORLD_SIZE=per_machine)
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "0")
    is_alone = num_processes == 1 < job.num_gpus
    virtual_gpu.start(job.machine, gpus=per_machine, dry=True, alone=is_alone, stands_for=stands_for)
    # The host reads a row's labels and padding, so they need values at any length.
    state.BLANK_INTEGERS = max(state.BLANK_INTEGERS, 2 * job.microbatch * job.length)
    try:
        return train(job, folder)
    except Exception as error:
        raise RuntimeError(traceback.format_exc()) from error  # a rank's own output is discarded


def dry_run_stages(job: Job, peer: Train | None = None) -> list[Result]:
    num_stages = 1 if peer else job.settings.get("pp_degree", 1)
    return run_forked(num_stages, partial(_run_rank, job, peer or _train_with_plugin, num_stages), MOST_SECONDS)


def dry_run(job: Job, peer: Train | None = None) -> Result:
    """A `peer` trains in place of the plugin. Raises `RankFailed` if the job fails, as when it runs out of memory."""
    stages = dry_run_stages(job, peer)
    return Result(
        max(stage.step_seconds for stage in stages),
        stages[0].tokens_a_step,
        max(stage.device_bytes for stage in stages),
        max(stage.host_bytes for stage in stages),
        max((stage.profile for stage in stages), key=lambda profile: profile["matmul"]),
        stages[0].estimate,
    )
