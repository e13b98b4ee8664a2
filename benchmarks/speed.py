"""Step time and peak memory of each layout, beside its peers and the matmul limit, in one run.

    python -m benchmarks.speed [--workload short|long|experts|context] [--only NAME ...] [--heads QUERIES KV]

It runs in float32 on CPU ranks, or in bf16 autocast if there is a GPU for each rank.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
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
from colo_plugin.check.training import count_replicas

PUBLISHED_MODEL = "HuggingFaceTB/SmolLM2-135M"
MIXTURE = dict(
    model_type="qwen3_moe", vocab_size=16384, hidden_size=768, num_hidden_layers=6, num_attention_heads=12,
    num_key_value_heads=4, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=512,
)  # fmt: skip
# SmolLM2's layers, with head counts that DeepSpeed can divide, and a vocabulary cut to suit the depth.
SHALLOW_LLAMA = dict(
    model_type="llama", vocab_size=16384, hidden_size=576, num_hidden_layers=6, num_attention_heads=8,
    num_key_value_heads=4, intermediate_size=1536, max_position_embeddings=8192,
)  # fmt: skip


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
    recomputes: bool = False
    clips: bool = True

    @property
    def device(self):
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if self.on_gpus else torch.device("cpu")

    def load(self, **options):
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32, **options)
        if self.recomputes:
            model.gradient_checkpointing_enable()
        return model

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
    ticks = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ticks.append(setup.now())

    dp = count_replicas(setup.num_ranks, plugin or {})
    args = TrainingArguments(
        str(folder), use_cpu=not setup.on_gpus, bf16=setup.on_gpus, max_steps=setup.num_steps, save_strategy="no",
        per_device_train_batch_size=1, gradient_accumulation_steps=setup.num_rows // dp, report_to=[],
        ddp_find_unused_parameters=False, learning_rate=speed_peers.LEARNING_RATE, lr_scheduler_type="constant",
        max_grad_norm=float(setup.clips), train_sampling_strategy="sequential", logging_steps=1,
    )  # fmt: skip
    extra = {} if plugin is None else {"plugins": [ColoPlugin(**plugin, fused_kernels=setup.fused_kernels)]}
    trainer = Trainer(setup.load(), args, train_dataset=setup.rows(), callbacks=[Clock()], **extra)
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return [speed_peers.Step(*step) for step in zip(ticks, losses, strict=True)]


def dense_contenders(num_ranks):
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


def expert_contenders(num_ranks):
    return {
        "colo-ep-zero1": partial(under_trainer, plugin={"ep_degree": num_ranks, "zero_stage": 1}),
        "transformers-ep-kept": partial(speed_peers.transformers_ep, keeps_weights=True),
        "colo-ep-zero3": partial(under_trainer, plugin={"ep_degree": num_ranks, "zero_stage": 3}),
        "transformers-ep": partial(speed_peers.transformers_ep, keeps_weights=False),
        "transformers-ep-tp": partial(speed_peers.transformers_tp, splits_experts=True),
    }


def context_contenders(num_ranks):
    contenders = {}
    for stage in (1, 3):
        plugin = {"cp_degree": num_ranks, "zero_stage": stage}
        contenders[f"colo-cp-zero{stage}"] = partial(under_trainer, plugin=plugin)
        contenders[f"deepspeed-ulysses-zero{stage}"] = partial(speed_peers.deepspeed_ulysses, stage=stage)
    return contenders


@dataclass(frozen=True)
class Workload:
    length: int  # tokens a row
    num_rows: int  # a step
    contenders: Callable = dense_contenders
    labelled: float = 1.0  # the share of a row
    config: dict | None = None  # of a model with random weights, in place of the published one
    splits_rows: bool = False
    clips: bool = True  # under the Trainer. The peers never do, so their losses equal its own only without.


WORKLOADS = {
    "short": Workload(128, 8, labelled=0.46),  # as in GSM8K's answers
    "long": Workload(1024, 4),
    "experts": Workload(512, 4, expert_contenders, config=MIXTURE, clips=False),
    "context": Workload(4096, 1, context_contenders, config=SHALLOW_LLAMA, splits_rows=True, clips=False),
}


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure(name, train, setup, folder):
    if name.startswith("deepspeed"):  # the other runs' libraries are loaded already, and do not count either
        speed_peers.import_deepspeed(setup)
    before = resident("VmRSS")
    steps = train(setup, folder)
    peak = resident("VmHWM") - before
    if setup.on_gpus:  # the plugin resets the allocator's peak as it samples, and keeps the highest in its report
        torch.distributed.barrier()
        report = folder / "colo_memory.json"
        ranks = json.loads(report.read_text())["ranks"] if report.exists() else None
        peak = ranks[torch.distributed.get_rank()]["peak_device_bytes"] if ranks else torch.cuda.max_memory_allocated()
    return steps, peak


def table_row(name, results, limit):
    runs = [steps for steps, _ in results]
    seconds = max(statistics.median(b.end - a.end for a, b in itertools.pairwise(steps)) for steps in runs)
    peaks = " / ".join(f"{peak / 2**20:.0f}" for _, peak in results)
    losses = [statistics.mean(s.loss for s in ranks if s.loss is not None) for ranks in zip(*runs, strict=True)]
    return f"| {name} | {seconds:.2f} | {limit / seconds:.0%} | {peaks} | {', '.join(f'{x:.4f}' for x in losses)} |"


def matmul_limit(setup, folder):
    """Seconds a step if the ranks did nothing but the model's matmuls, at their best rate and with every position
    through the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(setup.model))
    config = model.config
    products = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    products += config.num_hidden_layers * config.hidden_size * setup.length  # causal attention
    if stacked := sum(weight.numel() for weight in model.parameters() if weight.dim() == 3):
        products += stacked * config.num_experts_per_tok / config.num_experts
    size, dtype = (8192, torch.bfloat16) if setup.on_gpus else (1024, torch.float32)
    left, right, out = torch.randn(3, size, size, device=setup.device, dtype=dtype)
    times = []
    for _ in range(100):
        start = setup.now()
        torch.mm(left, right, out=out)
        times.append(setup.now() - start)
    return 6 * products * setup.length * setup.num_rows / setup.num_ranks / (2 * size**3 / min(times))


def save_random_model(args, workload, folder):
    if args.model or not workload.config:
        config = AutoConfig.from_pretrained(args.model or PUBLISHED_MODEL)
    else:
        config = AutoConfig.for_model(**workload.config)
    if args.heads:  # transformers' tensor parallelism needs head counts that the ranks divide
        config.num_attention_heads, config.num_key_value_heads = args.heads
        config.head_dim = config.hidden_size // args.heads[0]
    if args.layers:
        config.num_hidden_layers = args.layers
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="in place of the workload's own")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--workload", choices=WORKLOADS, default="short")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="some of the workload's runs")
    parser.add_argument("--heads", type=int, nargs=2, metavar=("QUERIES", "KV"), help="change the model's head counts")
    parser.add_argument("--layers", type=int, help="change the model's depth")
    parser.add_argument("--length", type=int, help="change the tokens a row")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing, in every run")
    parser.add_argument("--fused-kernels", action=argparse.BooleanOptionalAction, help="the plugin's setting")
    args = parser.parse_args()
    names = WORKLOADS[args.workload].contenders(args.ranks)
    if unknown := [name for name in args.only or () if name not in names]:
        parser.error(f"the workload {args.workload} has no run {unknown[0]}. Choose from {', '.join(names)}.")
    return args


def main():
    args = parse_arguments()
    workload = WORKLOADS[args.workload]
    scratch = tempfile.TemporaryDirectory()
    model = title = args.model or PUBLISHED_MODEL
    if workload.config and not args.model:
        title = f"A random {workload.config['model_type']}"
    if args.heads or args.layers or (workload.config and not args.model):
        # In a child, so that the ranks inherit none of its memory.
        (model,) = run_forked(1, lambda _: save_random_model(args, workload, scratch.name), 600)
    setup = Setup(
        model=model,
        num_ranks=args.ranks,
        num_steps=args.steps,
        length=args.length or workload.length,
        num_rows=workload.num_rows if workload.splits_rows else -(-workload.num_rows // args.ranks) * args.ranks,
        labelled=workload.labelled,
        on_gpus=torch.cuda.device_count() >= args.ranks,
        fused_kernels=args.fused_kernels,
        recomputes=args.recompute,
        clips=workload.clips,
    )
    limit = max(run_forked(args.ranks, partial(matmul_limit, setup), 300))
    print(f"{title}, {setup.num_rows} x {setup.length} tokens a step. The matmul limit is {limit:.2f} s.\n")
    print("| Run | s a step | Share of the limit | Peak MiB by rank | Losses |\n|---|---|---|---|---|", flush=True)
    contenders = workload.contenders(args.ranks)
    for name in args.only or contenders:
        try:
            results = run_forked(args.ranks, partial(measure, name, contenders[name], setup), 1800)
        except RankFailed as failure:
            print(f"| {name} | failed: {' '.join(str(failure).split())[:160]} | | | |", flush=True)
            continue
        print(table_row(name, results, limit), flush=True)


if __name__ == "__main__":
    main()
