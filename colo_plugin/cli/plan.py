"""`colo plan`: will it fit, and how?"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig

from colo_plugin.check.miniature import build_model
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings, format_bytes, parse_bytes
from colo_plugin.hf.models.structure import describe
from colo_plugin.memory.cuda import USABLE_SHARE
from colo_plugin.params.structure import ModelStructure, count_elements
from colo_plugin.planner.estimate import Estimate
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.rates import Rates, gpu_rates
from colo_plugin.planner.search import estimate_layouts

LORA_RANK = 16
MOST_DEVICES = 4096


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--gpus", type=_count, default=1, help="on all machines together")
    parser.add_argument("--gpus-per-machine", type=_count, default=8)
    parser.add_argument("--device-memory", default="80GiB")
    parser.add_argument("--host-memory", help="of each machine (default: 256GiB for each GPU)")
    parser.add_argument("--seq-len", type=_count, default=2048)
    parser.add_argument("--batch-size", type=_count, default=1, help="rows in a microbatch")
    parser.add_argument("--global-batch", type=_count, help="rows in a step (default: 8 microbatches for each GPU)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--lora", action="store_true", help=f"rank {LORA_RANK} adapters on a frozen model")
    parser.add_argument("--top", type=_count, default=5, help="how many layouts to show")
    parser.add_argument("--output", type=Path, help="where to write the best (default: colo.yaml, unless it exists)")


def run(args: argparse.Namespace) -> int:
    per_machine, total = min(args.gpus, args.gpus_per_machine), parse_bytes(args.device_memory)
    if args.gpus % per_machine:
        raise ValueError(f"--gpus {args.gpus} does not fill machines of {per_machine}. Set --gpus-per-machine.")
    global_batch = args.global_batch or 8 * args.gpus * args.batch_size
    if global_batch % args.batch_size:
        raise ValueError(f"--global-batch {global_batch} must be a multiple of --batch-size {args.batch_size}.")
    host = parse_bytes(args.host_memory) if args.host_memory else per_machine * 256 * 2**30
    hardware = Hardware(args.gpus, per_machine, int(total * USABLE_SHARE), host, gpu_rates(total, per_machine))
    work = Workload(
        args.batch_size,
        args.seq_len,
        global_batch // args.batch_size,
        args.gradient_checkpointing,
        autocasts=args.dtype != "float32",
        lora_rank=LORA_RANK * args.lora,
    )
    with torch.device("meta"):
        structure = describe(
            build_model(AutoConfig.from_pretrained(args.model), getattr(torch, args.dtype)), Settings()
        )
    console = Console(markup=False, highlight=False, width=max(Console().width, 120))
    console.print(f"{args.model}: {count_elements(structure.root) / 1e9:.2f}B parameters. Every figure is an estimate.")
    console.print(_assumed_gpu(hardware.rates))
    if not (fitting := _fitting(structure, work, hardware)):
        console.print(
            f"Nothing fits {args.gpus} x {format_bytes(total)} with {format_bytes(host)} of host memory a machine."
        )
        console.print(
            "\n".join(f"It would fit with {remedy}." for remedy in _remedies(structure, work, hardware))
            or "Use shorter rows."
        )
        return 1
    console.print(_table(fitting[: args.top], hardware))
    best = fitting[0].settings
    accumulation = work.num_microbatches // ParallelDims.of(best, args.gpus).dp
    flags = f"--per_device_train_batch_size {args.batch_size} --gradient_accumulation_steps {accumulation}"
    flags += " --gradient_checkpointing" * work.recomputes
    machines = {"num_machines": args.gpus // per_machine} if args.gpus > per_machine else {}
    text = f"# Train with: {flags}\n" + yaml.safe_dump(
        {"num_processes": args.gpus, **machines, "colo": best.as_section()}, sort_keys=False
    )
    path = args.output or Path("colo.yaml")
    if args.output is None and path.exists():
        console.print(f"{path} exists, and stays as it is. Pass --output to write this:\n{text}")
    else:
        path.write_text(text)
        console.print(f"Wrote {path}. Train with {flags}")
    return 0


def _assumed_gpu(rates: Rates) -> str:
    return (
        f"It assumes the {rates.name}: {rates.operations / 1e12:.0f} TFLOP/s, {rates.near / 1e9:.0f} GB/s to a GPU of "
        f"its machine, and {rates.far / 1e9:.0f} GB/s to another machine."
    )


def _fitting(structure: ModelStructure, work: Workload, hardware: Hardware) -> list[Estimate]:
    def keeps_batch(settings: Settings) -> bool:
        return work.num_microbatches % ParallelDims.of(settings, hardware.num_devices).dp == 0

    estimates = estimate_layouts(structure, Settings(), work, hardware)
    return [estimate for estimate in estimates if estimate.fits(hardware) and keeps_batch(estimate.settings)]


def _remedies(structure: ModelStructure, work: Workload, hardware: Hardware) -> Iterator[str]:
    recomputing = replace(work, recomputes=True)
    also = "" if work.recomputes else " and --gradient-checkpointing"
    if not work.recomputes and _fitting(structure, recomputing, hardware):
        yield "--gradient-checkpointing"
    if not work.lora_rank and _fitting(structure, replace(recomputing, lora_rank=LORA_RANK), hardware):
        yield f"--lora{also}"
    if roomy := _fitting(structure, recomputing, replace(hardware, host_bytes=None)):
        needed = min(estimate.host_bytes for estimate in roomy) * hardware.per_machine
        if needed > (hardware.host_bytes or needed):
            yield f"{format_bytes(needed)} of host memory a machine{also}"
    count = hardware.num_devices
    while (count := count * 2) <= MOST_DEVICES:
        per_machine = min(count, max(hardware.per_machine, 8)) if count % 8 == 0 or count < 8 else hardware.per_machine
        if _fitting(
            structure,
            replace(recomputing, num_microbatches=8 * count),
            replace(hardware, num_devices=count, per_machine=per_machine),
        ):
            yield f"--gpus {count}{also}"
            return


def _table(estimates: list[Estimate], hardware: Hardware) -> Table:
    def gib(*sizes: int) -> str:
        return " + ".join(f"{size / 2**30:.1f}" for size in sizes)

    caption = "GiB for the largest rank: weights + gradients + optimizer (+ activations on the device)."
    table = Table(
        "tp", "pp", "dp", "ZeRO", "Options", "Device", "Host", "Sent a step", "Idle", "Speed", caption=caption
    )
    for estimate in estimates:
        settings = estimate.settings
        dims = ParallelDims.of(settings, hardware.num_devices)
        hybrid = f"sharded over {settings.zero_shard_degree}" if settings.zero_shard_degree else None
        options = (hybrid, settings.placement, settings.schedule, settings.sequence_parallel and "sequence")
        table.add_row(
            *map(str, (dims.tp, dims.pp, dims.dp, settings.zero)),
            " ".join(option for option in options if option),
            gib(*estimate.device.values()),
            gib(*estimate.host.values()) if estimate.host_bytes else "",
            gib(estimate.sent_bytes),
            f"{estimate.idle_share:.0%}",
            f"{estimates[0].seconds / estimate.seconds:.2f}",
        )
    return table
