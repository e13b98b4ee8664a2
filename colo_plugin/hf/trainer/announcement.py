"""The table that tells the user the layout when training starts."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from colo_plugin.config import format_bytes
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.session import Session
from colo_plugin.hf.trainer.memory_callback import layout_of
from colo_plugin.pipeline.schedule import idle_share
from colo_plugin.tensor_parallel.region import Mode

logger = logging.getLogger("colo_plugin")


def _without_numbers(name: str) -> str:
    return ".".join(re.sub(r"\.\d+\b", ".*", name).removesuffix(".weight").split(".")[-2:])


def _tensor_parallel_rows(model: ShardedModel) -> Iterator[tuple[str, str]]:
    sizes: Counter[str] = Counter()
    specs = model.plan.specs.values()
    for spec in specs:
        sizes[_without_numbers(spec.name)] += 0 if spec.split else spec.shape.numel()
    share = sizes.total() / max(sum(spec.shape.numel() for spec in specs), 1)
    yield (
        "Replicated over tp",
        f"{share:.2%} of the weights: {', '.join(name for name, n in sizes.most_common(4) if n)}",
    )
    if slow := Counter(type(region.module).__name__ for region in model.regions if region.mode == Mode.GATHERED):
        yield "Gathered (slower)", ", ".join(f"{count} x {name}" for name, count in slow.items())


def announce(session: Session, model: nn.Module, args: Any, global_batch: int) -> None:
    engine, sharded, layout = session.ensure_engine(), session.models[model], layout_of(session)
    num_microbatches, device = args.gradient_accumulation_steps, engine.device
    if session.ensure_mesh().world.index:
        return
    limit = f", {format_bytes(device.capacity)}" if device.capacity < 2**62 else ""
    rows = [
        ("Layout", "tp {tp_degree} x pp {pp_degree} x dp {dp_degree}, ZeRO stage {zero_stage}".format(**layout)),
        ("Device", f"{device.name}{' (no GPU)' * (device.name == 'emulated')}{limit}, placement {layout['placement']}"),
        (
            "Global batch",
            f"{global_batch} = {args.train_batch_size} x {layout['dp_degree']} dp x {num_microbatches} steps",
        ),
    ]
    if degree := layout["zero_shard_degree"]:
        rows.append(("Hybrid sharding", f"{engine.mesh.dims.dp_replicate} replicas, each sharded over {degree} ranks"))
    if (cp := session.settings.cp) > 1:
        rows.append(("Context parallelism", f"each row's tokens are split over {cp} ranks"))
    if (ep := session.settings.ep) > 1:
        rows.append(("Expert parallelism", f"each layer's experts are shared out over {ep} ranks"))
    if session.settings.offload_activations:
        rows.append(("Activations", "the inputs of checkpointed layers wait in host memory"))
    if sharded.fused:
        rows.append(("Fused kernels", ", ".join(f"{count} x {name}" for name, count in sharded.fused.items())))
    if session.settings.tp > 1:
        rows += _tensor_parallel_rows(sharded)
    if engine.pipeline:
        rows.append(
            ("Stages", f"layers cut at {list(sharded.plan.partition.bounds[1:-1])}, {engine.pipeline.schedule}")
        )
        _warn_if_idle(engine.pipeline.schedule, session.settings.pp, num_microbatches)
    table = Table(title="ColoPlugin", show_header=False)
    for label, text in rows:
        table.add_row(label, Text(text))
    Console(stderr=True).print(table)


def _warn_if_idle(schedule: str, num_stages: int, num_microbatches: int) -> None:
    if num_microbatches < num_stages:
        logger.warning(
            f"[colo] {num_microbatches} microbatches cannot fill {num_stages} pipeline stages, which will idle "
            f"{idle_share(schedule, num_stages, num_microbatches):.0%} of the time. Raise gradient_accumulation_steps "
            f"to {4 * num_stages} or more, and lower the per-device batch to match."
        )
