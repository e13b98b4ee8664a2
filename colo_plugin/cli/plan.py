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
from torch import nn
from transformers import AutoConfig

from colo_plugin.check.miniature import build_model
from colo_plugin.comm.dims import ParallelDims, layout_problems
from colo_plugin.config import Settings, format_bytes, parse_bytes, refuse
from colo_plugin.hf.bootstrap.launch_file import read_layout
from colo_plugin.hf.models.quantization import four_bit_options, plan_in_four_bits
from colo_plugin.hf.models.structure import describe, model_problems
from colo_plugin.memory.cuda import USABLE_SHARE
from colo_plugin.params.structure import ModelStructure, count_elements
from colo_plugin.planner.estimate import Estimate
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.layouts import keeps_batch
from colo_plugin.planner.longest import STEP, longest_row
from colo_plugin.planner.rates import Rates, gpu_rates
from colo_plugin.planner.search import estimate_layouts, name_of

LORA_RANK = 16
MOST_DEVICES = 4096


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


class _NoteGiven(argparse.Action):
    """A flag beats the launch file, which beats the flag's default."""

    def __call__(self, parser: object, args: argparse.Namespace, value: object, flag: str | None = None) -> None:
        vars(args).update({self.dest: value, f"has_{self.dest}": True})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--config", type=Path, help="a launch file, whose colo: settings stay as they are")
    parser.add_argument("--gpus", type=_count, default=1, action=_NoteGiven, help="on all machines together")
    parser.add_argument("--gpus-per-machine", type=_count, default=8, action=_NoteGiven)
    parser.add_argument("--device-memory", default="80GiB")
    parser.add_argument("--host-memory", help="of each machine (default: 256GiB for each GPU)")
    parser.add_argument("--seq-len", type=_count, default=2048)
    parser.add_argument("--batch-size", type=_count, default=1, help="rows in a microbatch")
    parser.add_argument("--global-batch", type=_count, help="rows in a step (default: 8 microbatches for each GPU)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--lora", action="store_true", help=f"rank {LORA_RANK} adapters on a frozen model")
    parser.add_argument("--load-in-4bit", "--load_in_4bit", action="store_true", help="QLoRA: --lora on an NF4 base")
    parser.add_argument("--top", type=_count, default=5, help="how many layouts to show")
    parser.add_argument("--output", type=Path, help="where to write the best (default: colo.yaml, unless it exists)")


def _read_config(args: argparse.Namespace) -> Settings:
    """Also fills in the counts of GPUs that the flags leave out."""
    settings = Settings()
    if args.config:
        settings, (num_processes, num_machines), problems = read_layout(args.config, "num_processes", "num_machines")
        refuse(problems)
        if "has_gpus" not in args:
            args.gpus = num_processes
        if num_machines > 1 and "has_gpus_per_machine" not in args:
            args.gpus_per_machine = max(num_processes // num_machines, 1)
    args.gpus_per_machine = min(args.gpus, args.gpus_per_machine)
    return settings


def _hardware(args: argparse.Namespace, given: Settings) -> Hardware:
    per_machine = args.gpus_per_machine
    if args.gpus % per_machine:
        raise ValueError(f"--gpus {args.gpus} does not fill machines of {per_machine}. Set --gpus-per-machine.")
    total = parse_bytes(args.device_memory)
    usable = int(min(given.device_memory or total, total) * USABLE_SHARE)
    host = parse_bytes(args.host_memory) if args.host_memory else per_machine * 256 * 2**30
    return Hardware(args.gpus, per_machine, usable, host, gpu_rates(total, per_machine))


def _workload(args: argparse.Namespace) -> Workload:
    global_batch = args.global_batch or 8 * args.gpus * args.batch_size
    if global_batch % args.batch_size:
        raise ValueError(f"--global-batch {global_batch} must be a multiple of --batch-size {args.batch_size}.")
    return Workload(
        args.batch_size,
        args.seq_len,
        global_batch // args.batch_size,
        args.gradient_checkpointing,
        autocasts=args.dtype != "float32",
        lora_rank=LORA_RANK * args.lora,
    )


def run(args: argparse.Namespace) -> int:
    given = _read_config(args)
    hardware = _hardware(args, given)
    config = AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = build_model(config, getattr(torch, args.dtype))
    if quantization := four_bit_options(config, args.load_in_4bit):
        plan_in_four_bits(model, quantization)
        args.lora = True
    work = _workload(args)
    refuse(layout_problems(given, hardware.num_devices, hardware.per_machine) + _problems(model, given, work, hardware))
    structure = describe(model, given)
    console = Console(markup=False, highlight=False, width=max(Console().width, 120))
    console.print(f"{args.model}: {count_elements(structure.root) / 1e9:.2f}B parameters. Every figure is an estimate.")
    console.print(_assumed_gpu(hardware.rates))
    if fitting := _fitting(structure, given, work, hardware):
        console.print(_table(fitting[: args.top], hardware))
    else:
        total, host = format_bytes(parse_bytes(args.device_memory)), format_bytes(hardware.host_bytes or 0)
        console.print(f"Nothing fits {args.gpus} x {total} with {host} of host memory a machine.")
        for remedy in _remedies(structure, given, work, hardware):
            console.print(f"It would fit with {remedy}.")
    console.print(_longest_row(structure, given, work, hardware))
    if fitting:
        console.print(_write(fitting[0].settings, work, hardware, args.output))
    return 0 if fitting else 1


def _problems(model: nn.Module, given: Settings, work: Workload, hardware: Hardware) -> list[str]:
    problems = model_problems(model, given)
    if given.offload_activations and not work.recomputes:
        problems.append("offload_activations moves what gradient checkpointing keeps. Pass --gradient-checkpointing.")
    if not given.leaves_layout_open and not keeps_batch(given, work, hardware):
        dp = ParallelDims.of(given, hardware.num_devices).dp
        problems.append(f"--global-batch must be a multiple of --batch-size times the {dp} replicas.")
    return problems


def _write(best: Settings, work: Workload, hardware: Hardware, output: Path | None) -> str:
    """Returns what to tell the user."""
    accumulation = work.num_microbatches // ParallelDims.of(best, hardware.num_devices).dp
    flags = f"--per_device_train_batch_size {work.microbatch} --gradient_accumulation_steps {accumulation}"
    flags += " --gradient_checkpointing" * work.recomputes
    num_machines = hardware.num_devices // hardware.per_machine
    machines = {"num_machines": num_machines} if num_machines > 1 else {}
    text = f"# Train with: {flags}\n" + yaml.safe_dump(
        {"num_processes": hardware.num_devices, **machines, "colo": best.as_section()}, sort_keys=False
    )
    path = output or Path("colo.yaml")
    if output is None and path.exists():
        return f"{path} exists, and stays as it is. Pass --output to write this:\n{text}"
    path.write_text(text)
    return f"Wrote {path}. Train with {flags}"


def _longest_row(structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware) -> str:
    longest = longest_row(structure, given, replace(work, recomputes=True), hardware)
    if longest is None:
        return f"No row of {STEP:,} tokens fits, even with gradient checkpointing."
    length, estimate = longest
    host = f"{format_bytes(estimate.host_bytes * hardware.per_machine)} of" if estimate.host_bytes else "no"
    text = (
        f"The longest row that fits has {length:,} tokens, with gradient checkpointing and {host} host memory a "
        f"machine:\n  {name_of(estimate.settings)}"
    )
    if length > (num_positions := getattr(structure.config, "max_position_embeddings", None) or length):
        text += f"\nThe model's config allows {num_positions:,} positions."
    return text


def _assumed_gpu(rates: Rates) -> str:
    return (
        f"It assumes the {rates.name}: {rates.operations / 1e12:.0f} TFLOP/s, {rates.near / 1e9:.0f} GB/s to a GPU of "
        f"its machine, and {rates.far / 1e9:.0f} GB/s to another machine."
    )


def _fitting(structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware) -> list[Estimate]:
    estimates = estimate_layouts(structure, given, work, hardware, lambda each: keeps_batch(each, work, hardware))
    return [estimate for estimate in estimates if estimate.fits(hardware)]


def _remedies(structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware) -> Iterator[str]:
    recomputing = replace(work, recomputes=True)
    also = "" if work.recomputes else " and --gradient-checkpointing"
    if not work.recomputes and _fitting(structure, given, recomputing, hardware):
        yield "--gradient-checkpointing"
    if not work.lora_rank and _fitting(structure, given, replace(recomputing, lora_rank=LORA_RANK), hardware):
        yield f"--lora{also}"
    if roomy := _fitting(structure, given, recomputing, replace(hardware, host_bytes=None)):
        needed = min(estimate.host_bytes for estimate in roomy) * hardware.per_machine
        if needed > (hardware.host_bytes or needed):
            yield f"{format_bytes(needed)} of host memory a machine{also}"
    count = hardware.num_devices
    while (count := count * 2) <= MOST_DEVICES:
        per_machine = min(count, max(hardware.per_machine, 8)) if count % 8 == 0 or count < 8 else hardware.per_machine
        if _fitting(
            structure,
            given,
            replace(recomputing, num_microbatches=8 * count),
            replace(hardware, num_devices=count, per_machine=per_machine),
        ):
            yield f"--gpus {count}{also}"
            return


def _table(estimates: list[Estimate], hardware: Hardware) -> Table:
    def gib(*sizes: int) -> str:
        return " + ".join(f"{size / 2**30:.1f}" for size in sizes)

    caption = "GiB for the largest rank: weights + gradients + optimizer + activations."
    table = Table(
        "tp",
        "pp",
        "cp",
        "ep",
        "dp",
        "ZeRO",
        "Options",
        "Device",
        "Host",
        "Sent a step",
        "Idle",
        "Speed",
        caption=caption,
    )
    for estimate in estimates:
        settings = estimate.settings
        dims = ParallelDims.of(settings, hardware.num_devices)
        hybrid = f"sharded over {settings.zero_shard_degree}" if settings.zero_shard_degree else None
        sequence = "sequence" if settings.sequence_parallel else None
        offloaded = "offloaded activations" if settings.offload_activations else None
        options = (hybrid, settings.placement, offloaded, settings.schedule, sequence)
        table.add_row(
            *map(str, (dims.tp, dims.pp, dims.cp, dims.ep, dims.dp, settings.zero)),
            ", ".join(option for option in options if option),
            gib(*estimate.device.values()),
            gib(*estimate.host.values()) if estimate.host_bytes else "",
            gib(estimate.sent_bytes),
            f"{estimate.idle_share:.0%}",
            f"{estimates[0].seconds / estimate.seconds:.2f}",
        )
    return table
