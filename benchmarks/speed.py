"""Step time and peak memory of each layout, beside its peers and the matmul limit, in one run.

    python -m benchmarks.speed [--workload short|long] [--only NAME ...] [--heads QUERIES KV] [--fused-kernels]

It runs in float32 on CPU ranks, or in bf16 autocast if there is a GPU for each rank.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks import speed_peers
from colo_plugin import ColoPlugin
from colo_plugin.check.forking import RankFailed, run_forked

# Tokens a row, rows a step, and the labelled share, which for "short" is that of GSM8K's answers.
WORKLOADS = {"short": (128, 8, 0.46), "long": (1024, 4, 1.0)}


@dataclass
class Setup:
    model: str
    num_ranks: int
    num_steps: int
    length: int
    num_rows: int
    labelled: float
    on_gpus: bool
    fused_kernels: bool | None = None

    @property
    def device(self):
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if self.on_gpus else torch.device("cpu")

    def load(self, **options):
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32, **options)

    def rows(self):
        ids = torch.randint(
            3, 1000, (self.num_steps * self.num_rows, self.length), generator=torch.Generator().manual_seed(0)
        )
        labels = ids.masked_fill(torch.arange(self.length) < self.length * (1 - self.labelled), -100)
        return [{"input_ids": row, "labels": its_labels} for row, its_labels in zip(ids, labels, strict=True)]

    def autocast(self):
        return torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpus)

    def now(self):
        if self.on_gpus:
            torch.cuda.synchronize()
        return time.perf_counter()


def under_trainer(setup, folder, plugin=None):
    """The time at the end of each step."""
    ticks = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ticks.append(setup.now())

    dp = setup.num_ranks // ((plugin or {}).get("tp_degree", 1) * (plugin or {}).get("pp_degree", 1))
    args = TrainingArguments(
        str(folder), use_cpu=not setup.on_gpus, bf16=setup.on_gpus, max_steps=setup.num_steps, save_strategy="no",
        per_device_train_batch_size=1, gradient_accumulation_steps=setup.num_rows // dp, report_to=[],
        ddp_find_unused_parameters=False,
    )  # fmt: skip
    extra = {} if plugin is None else {"plugins": [ColoPlugin(**plugin, fused_kernels=setup.fused_kernels)]}
    Trainer(setup.load(), args, train_dataset=setup.rows(), callbacks=[Clock()], **extra).train()
    return ticks


def contenders(num_ranks):
    return {
        "ddp": under_trainer,
        "colo-tp": partial(under_trainer, plugin={"tp_degree": num_ranks}),
        "transformers-tp": speed_peers.transformers_tp,
        "colo-pp": partial(under_trainer, plugin={"pp_degree": num_ranks}),
        "torch-1f1b": speed_peers.torch_pipelining,
        **{f"colo-zero{stage}": partial(under_trainer, plugin={"zero_stage": stage}) for stage in (1, 2, 3)},
        "colo-planner": partial(under_trainer, plugin={}),
        "fsdp2": speed_peers.fsdp2,
        **{f"deepspeed-zero{stage}": partial(speed_peers.deepspeed_zero, stage=stage) for stage in (2, 3)},
    }


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure(train, setup, folder):
    before = resident("VmRSS")
    ticks = train(setup, folder)
    peak = resident("VmHWM") - before
    if setup.on_gpus:  # the plugin resets the allocator's peak as it samples, and keeps the highest in its report
        torch.distributed.barrier()
        report = folder / "colo_memory.json"
        ranks = json.loads(report.read_text())["ranks"] if report.exists() else None
        peak = ranks[torch.distributed.get_rank()]["peak_device_bytes"] if ranks else torch.cuda.max_memory_allocated()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ticks)), peak


def matmul_limit(setup, folder):
    """Seconds a step if the ranks did nothing but the model's matmuls, at their best rate and with every position
    through the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(setup.model))
    config = model.config
    products = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    products += config.num_hidden_layers * config.hidden_size * setup.length  # causal attention
    size, dtype = (8192, torch.bfloat16) if setup.on_gpus else (1024, torch.float32)
    left, right, out = torch.randn(3, size, size, device=setup.device, dtype=dtype)
    times = []
    for _ in range(100):
        start = setup.now()
        torch.mm(left, right, out=out)
        times.append(setup.now() - start)
    return 6 * products * setup.length * setup.num_rows / setup.num_ranks / (2 * size**3 / min(times))


def save_variant(model, heads, folder):
    """transformers' tensor parallelism needs head counts that the ranks divide. The weights are random."""
    config = AutoConfig.from_pretrained(model)
    config.num_attention_heads, config.num_key_value_heads = heads
    config.head_dim = config.hidden_size // heads[0]
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--workload", choices=WORKLOADS, default="short")
    parser.add_argument("--only", nargs="+", choices=contenders(2), default=list(contenders(2)), metavar="NAME")
    parser.add_argument("--heads", type=int, nargs=2, metavar=("QUERIES", "KV"), help="change the model's head counts")
    parser.add_argument("--fused-kernels", action=argparse.BooleanOptionalAction, help="the plugin's setting")
    args = parser.parse_args()
    scratch, model = tempfile.TemporaryDirectory(), args.model
    if args.heads:  # in a child, so that the ranks inherit none of its memory
        (model,) = run_forked(1, lambda _: save_variant(args.model, args.heads, scratch.name), 600)
    length, num_rows, labelled = WORKLOADS[args.workload]
    num_rows = -(-num_rows // args.ranks) * args.ranks
    on_gpus = torch.cuda.device_count() >= args.ranks
    setup = Setup(model, args.ranks, args.steps, length, num_rows, labelled, on_gpus, args.fused_kernels)
    limit = max(run_forked(args.ranks, partial(matmul_limit, setup), 300))
    print(f"{args.model}, {num_rows} x {length} tokens a step. The matmul limit is {limit:.2f} s.\n")
    print("| Run | s a step | Share of the limit | Peak MiB by rank |\n|---|---|---|---|", flush=True)
    for name in args.only:
        try:
            results = run_forked(args.ranks, partial(measure, contenders(args.ranks)[name], setup), 1800)
        except RankFailed as failure:
            print(f"| {name} | failed: {str(failure).splitlines()[0][:100]} | | |", flush=True)
            continue
        seconds, peaks = max(s for s, _ in results), " / ".join(f"{peak / 2**20:.0f}" for _, peak in results)
        print(f"| {name} | {seconds:.2f} | {limit / seconds:.0%} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
