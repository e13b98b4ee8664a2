"""The table that tells the user what will run, when training starts."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import format_bytes
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.session import Session
from colo_plugin.hf.trainer import accumulation
from colo_plugin.hf.trainer.memory_callback import layout_of
from colo_plugin.params.spec import ParamSpec
from colo_plugin.pipeline.schedule import idle_share
from colo_plugin.planner.naming import name_axes
from colo_plugin.tensor_parallel.region import Mode

logger = logging.getLogger("colo_plugin")
Rows = Iterator[tuple[str, str]]

_SHARDED = {1: "optimizer state", 2: "gradients and optimizer state", 3: "parameters, gradients and optimizer state"}
_PLACEMENTS = {
    "cuda": "cuda: model states stay on the device",
    "cpu": "cpu: parameters, gradients and optimizer state are offloaded to the CPU",
    "auto": "auto: what does not fit the device is offloaded to the CPU",
}
# Any other setting gets a row under its own name.
_DESCRIBED = (
    "tp_degree", "pp_degree", "cp_degree", "ep_degree", "zero_stage", "zero_shard_degree", "placement", "schedule",
    "device_memory", "sequence_parallel", "pp_cuts", "tp_plan", "fused_kernels", "offload_activations", "async_save",
)  # fmt: skip


def announce(session: Session, model: nn.Module, args: Any, global_batch: int) -> None:
    engine = session.ensure_engine()
    if engine.mesh.world.index:
        return
    sharded = session.models[model]
    rows = [
        *_model_rows(sharded),
        ("Layout", name_axes(layout_of(session))),
        *_axis_rows(sharded),
        *_device_rows(engine),
        *_option_rows(sharded, args, session.driver.recomputes(model)),
        ("Global batch", _describe_batch(args, engine.mesh.dims, global_batch)),
    ]
    table = Table(title="ColoPlugin", show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, Text(text))
    Console(stderr=True).print(table)
    if engine.pipeline:
        _warn_if_idle(engine.pipeline.schedule, engine.settings.pp, args.gradient_accumulation_steps)


def _num_weights(spec: ParamSpec) -> int:
    """The scales of a 4-bit matrix are stored as bytes, and are not weights."""
    is_scales = spec.dtypes.stored == torch.uint8 and not spec.dequantized
    return 0 if is_scales else spec.matrix_shape.numel()


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _model_rows(model: ShardedModel) -> Rows:
    specs = [spec for spec in model.plan.specs.values() if _num_weights(spec)]
    trained = [spec for spec in specs if spec.is_trainable]
    total = sum(map(_num_weights, specs))
    num_trained = sum(map(_num_weights, trained))
    share = "all trainable" if num_trained == total else f"{num_trained:,} trainable ({num_trained / total:.2%})"
    yield "Parameters", f"{total:,}, {share}"

    sizes: Counter[str] = Counter()
    for spec in specs:
        sizes["4-bit" if spec.dequantized else _dtype_name(spec.dtypes.stored)] += _num_weights(spec)
    parts = [f"{' and '.join(name for name, _ in sizes.most_common())} weights"]
    autocast = model.engine.autocast_dtype
    parts.append(f"{_dtype_name(autocast)} autocast" if autocast else "no autocast")
    parts += sorted({f"{_dtype_name(spec.dtypes.master)} master weights" for spec in trained if spec.dtypes.master})
    if model.engine.gradients.loss_scale:
        parts.append("loss scaling")
    yield "Precision", ", ".join(parts)


def _axis_rows(model: ShardedModel) -> Rows:
    settings, dims = model.engine.settings, model.plan.dims
    if settings.zero and dims.dp_shard == 1:
        yield "ZeRO", "shards nothing, since each shard group has one rank"
    elif settings.zero:
        hybrid = f", in each of {dims.dp_replicate} replicas (HSDP)" if dims.dp_replicate > 1 else ""
        yield "ZeRO", f"shards {_SHARDED[settings.zero]} over {dims.dp_shard} ranks{hybrid}"
    if dims.tp > 1:
        yield from _tensor_parallel_rows(model)
    if pipeline := model.engine.pipeline:
        cuts = ", ".join(map(str, model.plan.partition.bounds[1:-1]))
        yield "Pipeline", f"{pipeline.schedule} schedule, cut before layer {cuts}"
    if dims.cp > 1:
        yield "Context parallel", f"each sequence is split over {dims.cp} ranks (Ulysses)"
    if dims.ep > 1:
        yield "Expert parallel", f"each layer's experts are split over {dims.ep} ranks"


def _without_numbers(name: str) -> str:
    return ".".join(re.sub(r"\.\d+\b", ".*", name).removesuffix(".weight").split(".")[-2:])


def _tensor_parallel_rows(model: ShardedModel) -> Rows:
    settings, specs = model.engine.settings, model.plan.specs.values()
    whole: Counter[str] = Counter()
    for spec in specs:
        whole[_without_numbers(spec.name)] += 0 if spec.split else _num_weights(spec)
    share = 1 - whole.total() / max(sum(map(_num_weights, specs)), 1)
    parts = [f"splits {share:.2%} of the parameters"]
    if settings.sequence_parallel:
        parts.append("with sequence parallelism")
    if settings.tp_plan:
        parts.append("with your tp_plan")
    yield "Tensor parallel", ", ".join(parts)
    if names := [name for name, size in whole.most_common(4) if size]:
        yield "Replicated over tp", ", ".join(names)
    if slow := Counter(type(region.module).__name__ for region in model.regions if region.mode == Mode.GATHERED):
        yield "Gathered (slower)", ", ".join(f"{count} x {name}" for name, count in slow.items())


def _device_rows(engine: Engine) -> Rows:
    device = engine.device
    name = {"cpu": "CPU (no GPU)", "emulated": "emulated on the CPU (no GPU)"}.get(device.name, device.name)
    yield "Device", name + (f", up to {format_bytes(device.capacity)} a rank" if device.capacity < 2**62 else "")
    if engine.settings.placement or device.is_separate:
        yield "Placement", _PLACEMENTS[engine.settings.placement or "cuda"]


def _option_rows(model: ShardedModel, args: Any, recomputes: bool) -> Rows:
    settings = model.engine.settings
    activations = "gradient checkpointing" if recomputes else "no gradient checkpointing"
    yield "Activations", activations + (", layer inputs offloaded to the CPU" if settings.offload_activations else "")
    if model.fused:
        yield "Fused kernels", ", ".join(f"{count} x {name}" for name, count in model.fused.items())
    elif settings.fused_kernels is not None:
        yield "Fused kernels", "none applies to this model" if settings.fused_kernels else "off"
    if args.torch_compile:
        yield "torch.compile", "each layer"
    if settings.async_save:
        yield "Checkpoints", "written in the background (async_save)"
    yield from ((key, str(value)) for key, value in settings.as_section().items() if key not in _DESCRIBED)


def _describe_batch(args: Any, dims: ParallelDims, global_batch: int) -> str:
    """The ranks of a replica share a batch, where DDP gives each rank its own."""
    size, steps = args.train_batch_size, args.gradient_accumulation_steps
    if args.accelerator_config.split_batches:
        return f"{size * steps} = {size} over all dp ranks (split_batches) x {steps} accumulation"
    text = f"{global_batch} = {size} per device x {dims.dp} dp x {steps} accumulation"
    given_steps = accumulation.given(args)
    ddp_batch = size * dims.dp * dims.replica * given_steps
    if steps != given_steps:
        text += f"\nThe planner raised gradient_accumulation_steps from {given_steps}, to keep this batch."
    if ddp_batch != global_batch:
        text += (
            f"\nDDP would take {ddp_batch}: here {dims.replica} ranks share each batch. "
            f"To match it, set gradient_accumulation_steps={given_steps * ddp_batch // global_batch}."
        )
    return text


def _warn_if_idle(schedule: str, num_stages: int, num_microbatches: int) -> None:
    if num_microbatches < num_stages:
        logger.warning(
            f"[colo] {num_microbatches} microbatches cannot fill {num_stages} pipeline stages, which will idle "
            f"{idle_share(schedule, num_stages, num_microbatches):.0%} of the time.\n[colo] Raise "
            f"gradient_accumulation_steps to {4 * num_stages} or more, and lower the per-device batch to match."
        )
