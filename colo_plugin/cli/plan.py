"""`colo plan`: will it fit, and how?"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.console import Console
from torch import nn
from transformers import AutoConfig

from colo_plugin.check.miniature import build_model, has_optional_vision
from colo_plugin.cli import plan_output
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
from colo_plugin.planner.longest import longest_row
from colo_plugin.planner.rates import gpu_rates
from colo_plugin.planner.search import estimate_layouts, without_near_duplicates

LORA_RANK = 16
MOST_DEVICES = 4096
LEAST_WIDTH = 120  # the table's figures would be cut short in less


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
    parser.add_argument("--gpus-per-machine", type=_count, default=8, action=_NoteGiven, help="default: 8")
    parser.add_argument("--device-memory", default="80GiB", help="of each GPU, such as 80G or 24GiB (default: 80GiB)")
    parser.add_argument("--host-memory", help="of each machine (default: 256GiB for each GPU)")
    parser.add_argument("--seq-len", type=_count, default=2048, help="tokens in a row, those of images included")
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
        settings, (num_processes, num_machines) = read_layout(args.config, "num_processes", "num_machines")
        if "has_gpus" not in args:
            args.gpus = num_processes
        if num_machines > 1 and "has_gpus_per_machine" not in args:
            args.gpus_per_machine = max(num_processes // num_machines, 1)
    args.gpus_per_machine = min(args.gpus, args.gpus_per_machine)
    return settings


def _size(flag: str, text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
    if size < 2**20:
        raise ValueError(f"{flag} {text} is only {format_bytes(size)}. Give a unit, as in 80G.")
    return size


def _model_config(name: str) -> Any:
    """The hub's client would complain of a mistyped path as of a bad repository name."""
    is_path = name.startswith((".", "/", "~")) or name.endswith(("/", ".json")) or name.count("/") > 1
    if is_path and not Path(name).exists():
        raise ValueError(f"{name} does not exist. Give a hub name, a model's folder or its config.json.")
    return AutoConfig.from_pretrained(name)


def _hardware(args: argparse.Namespace, given: Settings) -> Hardware:
    per_machine = args.gpus_per_machine
    if args.gpus % per_machine:
        raise ValueError(f"--gpus {args.gpus} does not fill machines of {per_machine}. Set --gpus-per-machine.")
    total = _size("--device-memory", args.device_memory)
    usable = int(min(given.device_memory or total, total) * USABLE_SHARE)
    host = _size("--host-memory", args.host_memory) if args.host_memory else per_machine * 256 * 2**30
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
    config = _model_config(args.model)
    with torch.device("meta"):
        model = build_model(config, getattr(torch, args.dtype))
    if quantization := four_bit_options(config, args.load_in_4bit):
        plan_in_four_bits(model, quantization)
        args.lora = True
    work = _workload(args)
    refuse(layout_problems(given, hardware.num_devices, hardware.per_machine) + _problems(model, given, work, hardware))
    structure = describe(model, given)
    console = Console(markup=False, emoji=False, highlight=False, width=max(Console().width, LEAST_WIDTH))
    size = f"{count_elements(structure.root) / 1e9:.2f}B parameters"
    if has_optional_vision(config):
        size += " without the vision tower"
    console.print(f"{args.model}: {size}. Every figure is an estimate.")
    console.print(plan_output.describe_job(work, args.dtype, bool(quantization)))
    console.print(plan_output.describe_hardware(hardware), end="\n\n")
    if fitting := _fitting(structure, given, work, hardware):
        console.print(plan_output.table_of(without_near_duplicates(fitting)[: args.top], hardware))
        console.print(f"\n{plan_output.LEGEND}")
    else:
        console.print("Nothing fits.")
        for remedy in _remedies(structure, given, work, hardware):
            console.print(f"It would fit with {remedy}.")
    longest = longest_row(structure, given, replace(work, recomputes=True), hardware)
    console.print(f"\n{plan_output.describe_longest_row(longest, structure.config, hardware)}")
    if fitting:
        console.print(f"\n{_write(fitting[0].settings, work, hardware, args.output)}", soft_wrap=True)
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
    try:
        path.write_text(text)
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}. Name another file with --output.") from None
    return f"Wrote {path}. Train with {flags}"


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
