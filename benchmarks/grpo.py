"""GRPO on two CPU ranks: step time, generation time and memory under ZeRO-3 and tp, as ratios to stock DDP.

Every layout samples the same number of tokens in a step. It exits with 1 if ZeRO-3's generation misses its target.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from colo_plugin import ColoPlugin

NUM_RANKS = 2
LAYOUTS = {"stock DDP": None, "ZeRO-3": dict(zero_stage=3), "tp": dict(tp_degree=NUM_RANKS)}
COMPLETIONS_A_STEP = 8
MOST_GENERATION_RATIO = 1.3
COLUMNS = {"step": "s", "generation": "s", "peak memory": "GiB", "memory between steps": "GiB"}
GIB = 2**30


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = {name: [] for name in COLUMNS}

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        dist.barrier()
        self.started = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.samples["step"].append(time.perf_counter() - self.started)
        self.samples["peak memory"].append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB)
        self.samples["memory between steps"].append(psutil.Process().memory_info().rss / GIB)


class TimedTrainer(GRPOTrainer):
    clock: Clock

    def _generate_single_turn(self, *args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        output = super()._generate_single_turn(*args, **kwargs)
        self.clock.samples["generation"].append(time.perf_counter() - started)
        return output


def length_reward(completions: list[str], **_: object) -> list[float]:
    return [len(text) / 100 for text in completions]


def train(rank: int, plugin: dict | None, flags: argparse.Namespace, folder: Path) -> None:
    place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=NUM_RANKS, LOCAL_WORLD_SIZE=NUM_RANKS)
    os.environ.update({key: str(value) for key, value in place.items()}, OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=NUM_RANKS)
    num_replicas = NUM_RANKS // (plugin or {}).get("tp_degree", 1)
    args = GRPOConfig(
        str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, max_steps=1 + flags.steps,
        per_device_train_batch_size=COMPLETIONS_A_STEP // num_replicas, num_generations=4,
        max_completion_length=flags.tokens, generation_kwargs={"min_new_tokens": flags.tokens}, save_strategy="no",
        disable_tqdm=True, report_to=[],
    )  # fmt: skip
    trainer = TimedTrainer(
        AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32),
        length_reward,
        args,
        train_dataset=Dataset.from_list([{"prompt": f"The sum of {n} and {n + 7} is"} for n in range(10, 90)]),
        processing_class=AutoTokenizer.from_pretrained(flags.model),
        **({"plugins": [ColoPlugin(**plugin)]} if plugin else {}),
    )
    trainer.clock = Clock()
    trainer.add_callback(trainer.clock)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    medians = {name: statistics.median(values[1:]) for name, values in trainer.clock.samples.items()}
    medians["peak memory"] = max(trainer.clock.samples["peak memory"])
    (folder / f"{rank}.json").write_text(json.dumps(medians))
    dist.barrier()


def measure(plugin: dict | None, flags: argparse.Namespace) -> dict[str, float]:
    """Each figure of the rank where it is highest."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=train, args=(rank, plugin, flags, folder)) for rank in range(NUM_RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit("A rank failed.")
        results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(NUM_RANKS)]
    return {name: max(result[name] for result in results) for name in COLUMNS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="in each completion")
    parser.add_argument("--steps", type=int, default=3, help="to time, after one that warms up")
    flags = parser.parse_args()
    results = {name: measure(plugin, flags) for name, plugin in LAYOUTS.items()}
    stock = results["stock DDP"]
    print(f"| Layout | {' | '.join(name.capitalize() for name in COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for layout, result in results.items():
        cells = (f"{result[name]:.2f} {unit} ({result[name] / stock[name]:.2f}x)" for name, unit in COLUMNS.items())
        print(f"| {layout} | {' | '.join(cells)} |")
    ratio = results["ZeRO-3"]["generation"] / stock["generation"]
    print(f"ZeRO-3's generation takes {ratio:.2f}x DDP's. The target is at most {MOST_GENERATION_RATIO}x.")
    return int(ratio > MOST_GENERATION_RATIO)


if __name__ == "__main__":
    sys.exit(main())
