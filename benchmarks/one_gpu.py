"""SmolLM2-135M's architecture on one GPU: the plugin's step time and peak memory, as ratios to the stock Trainer's.

python -m benchmarks.one_gpu

The weights and tokens are random, so it needs no network. It exits with 1 if the losses differ from the stock run's.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# Looking for a GPU in this way does not start CUDA, which the forked runs could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.shapes import MODELS
from colo_plugin import ColoPlugin

SMOLLM2_135M = dict(MODELS["SmolLM2-135M"], max_position_embeddings=8192, rms_norm_eps=1e-5)
MIB = 2**20
NUM_TOKENS_USED = 64  # few enough to be learned in some steps, so that the losses show whether a run trains
NUM_WARMUP_STEPS = 2
LOSS_TOLERANCE = 0.05  # of the stock run's whole fall


@dataclass
class Result:
    losses: list[float]
    step_seconds: float
    peak_bytes: int
    moved_bytes: int  # between the host and the GPU, in the last step


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())

    def median_step(self) -> float:
        ends = self.step_ends
        return statistics.median(ends[step] - ends[step - 1] for step in range(NUM_WARMUP_STEPS, len(ends)))


def train(plugin: dict | None, options: argparse.Namespace) -> Result:
    """`plugin` holds ColoPlugin's arguments; `None` gives the stock Trainer."""
    # A Trainer that sees several GPUs uses them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SMOLLM2_135M, use_cache=False))
    tokens = torch.randint(NUM_TOKENS_USED, (options.steps * options.batch_size, options.length))
    rows = [dict(input_ids=row, labels=row) for row in tokens]
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            bf16=has_bf16,
            fp16=not has_bf16,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        extra = {} if plugin is None else {"plugins": [ColoPlugin(zero_stage=0, **plugin)]}
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[stopwatch], **extra)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if plugin is None:
            peak_bytes = torch.cuda.max_memory_allocated()
            moved_bytes = 0
        else:  # the plugin resets torch's peak as it samples
            (report,) = json.loads((Path(folder) / "colo_memory.json").read_text())["ranks"]
            peak_bytes = report["peak_device_bytes"]
            moved_bytes = report["last_step"]["host_to_device_bytes"] + report["last_step"]["device_to_host_bytes"]
    losses = [float(row["loss"]) for row in trainer.state.log_history if "loss" in row]
    return Result(losses, stopwatch.median_step(), peak_bytes, moved_bytes)


def train_in_fresh_process(plugin: dict | None, options: argparse.Namespace) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(train, plugin, options).result()


def losses_agree(losses: list[float], stock: list[float]) -> bool:
    allowed = LOSS_TOLERANCE * (stock[0] - stock[-1])
    return all(abs(ours - theirs) < allowed for ours, theirs in zip(losses, stock, strict=True))


def table_row(name: str, result: Result, stock: Result) -> str:
    cells = [
        name,
        f"{result.step_seconds * 1e3:.0f}",
        f"{result.step_seconds / stock.step_seconds:.2f}x",
        f"{result.peak_bytes / MIB:.0f}",
        f"{result.peak_bytes / stock.peak_bytes:.2f}x",
        f"{result.moved_bytes / MIB:.1f}",
        f"{result.losses[0]:.3f} -> {result.losses[-1]:.3f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--device_memory", default="2GiB", help="the limit for placement auto")
    options = parser.parse_args(arguments)
    if options.steps <= NUM_WARMUP_STEPS:
        parser.error(f"The first {NUM_WARMUP_STEPS} steps are not timed, so --steps must be larger.")
    if not torch.cuda.is_available():
        parser.error("It needs a GPU, and torch sees none.")

    runs = {
        "stock": None,
        "plugin": {},
        "cpu": dict(placement="cpu"),
        "auto": dict(placement="auto", device_memory=options.device_memory),
    }
    results = {name: train_in_fresh_process(plugin, options) for name, plugin in runs.items()}
    stock = results["stock"]
    print("| Run | Step, ms | To stock | Peak, MiB | To stock | Moved in a step, MiB | Loss |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, result in results.items():
        print(table_row(name, result, stock))
    agreements = {
        name: losses_agree(result.losses, stock.losses) for name, result in results.items() if name != "stock"
    }
    for name, holds in agreements.items():
        print("ok  " if holds else "MISS", f"{name}: the losses agree with the stock Trainer's")
    return int(not all(agreements.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
