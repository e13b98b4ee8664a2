"""What `colo plan` prints."""

from __future__ import annotations

from typing import Any

import rich.box
from rich.table import Table

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import format_bytes
from colo_plugin.planner.estimate import Estimate
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.longest import STEP, LongestRow
from colo_plugin.planner.naming import name_options, name_settings

LEGEND = (
    "Sizes are GiB on the fullest rank. Sent is for one step, and Bubble is the pipeline's idle share.\n"
    "Speed is relative to the first row. A simpler layout ranks higher unless another is clearly faster."
)


def describe_job(work: Workload, dtype: str, is_four_bit: bool) -> str:
    method = f"{'QLoRA' if is_four_bit else 'LoRA'} of rank {work.lora_rank}" if work.lora_rank else "full training"
    return (
        f"Job: {method} in {dtype} with AdamW, {'with' if work.recomputes else 'no'} gradient checkpointing.\n"
        f"Batch: {work.microbatch} x {work.length:,} tokens a microbatch, global batch "
        f"{work.microbatch * work.num_microbatches}."
    )


def describe_hardware(hardware: Hardware) -> str:
    rates = hardware.rates
    return (
        f"Hardware: {hardware.num_devices} x {format_bytes(hardware.device_bytes)} usable; a machine has "
        f"{hardware.per_machine}, and {format_bytes(hardware.host_bytes or 0)} of host memory.\n"
        f"It assumes the {rates.name}'s speeds: {rates.operations / 1e12:.0f} TFLOP/s, {rates.near / 1e9:.0f} GB/s "
        f"inside a machine, {rates.far / 1e9:.0f} GB/s between machines."
    )


def describe_longest_row(longest: LongestRow | None, config: Any, hardware: Hardware) -> str:
    if longest is None:
        return f"No row of {STEP:,} tokens fits, even with gradient checkpointing."
    length, estimate = longest
    host = f"{format_bytes(estimate.host_bytes * hardware.per_machine)} of" if estimate.host_bytes else "no"
    text = (
        f"The longest row that fits has {length:,} tokens, with gradient checkpointing and {host} host memory a "
        f"machine:\n  {name_settings(estimate.settings, hardware.num_devices)}"
    )
    if length > (num_positions := getattr(config, "max_position_embeddings", None) or length):
        text += f"\nThe model's config allows {num_positions:,} positions."
    return text


def table_of(estimates: list[Estimate], hardware: Hardware) -> Table:
    table = Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for label in ("tp", "pp", "dp", "cp", "ep", "ZeRO"):
        table.add_column(label, justify="right", no_wrap=True)
    for label in ("Params", "Grads", "Optim", "Activ", "Device", "Host", "Sent", "Bubble", "Speed"):
        table.add_column(label, justify="right", no_wrap=True)
    table.add_column("Options", overflow="fold")
    for estimate in estimates:
        settings = estimate.settings
        dims = ParallelDims.of(settings, hardware.num_devices)
        sizes = (*estimate.device.values(), estimate.device_bytes, estimate.host_bytes, estimate.sent_bytes)
        table.add_row(
            *map(str, (dims.tp, dims.pp, dims.dp, dims.cp, dims.ep, settings.zero)),
            *(f"{size / 2**30:.1f}" for size in sizes),
            f"{estimate.idle_share:.0%}",
            f"{estimates[0].seconds / estimate.seconds:.2f}",
            ", ".join(name_options(settings.as_section())),
        )
    return table
