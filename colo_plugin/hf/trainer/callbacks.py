"""What the plugin tells the user: the layout at the start, memory and speed in the logs, and the report."""

from __future__ import annotations

import logging
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn
from transformers import TrainerCallback

from colo_plugin.checkpoint.files import write_json
from colo_plugin.config import format_bytes
from colo_plugin.engine.model import ShardedModel
from colo_plugin.engine.statistics import REPORT_NAME, REPORT_VERSION
from colo_plugin.hf.session import Job
from colo_plugin.memory.device import Kind, Place
from colo_plugin.pipeline.schedule import idle_share
from colo_plugin.tensor_parallel.region import Mode

logger = logging.getLogger("colo_plugin")


class MemoryCallback(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.job, self.num_tokens, self.since = job, 0, time.perf_counter()
        self.flops_a_token: int | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.num_tokens, self.since, self.flops_a_token = 0, time.perf_counter(), None

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.job.engine.statistics.start_step()

    def count_tokens(self, model: nn.Module, inputs: dict[str, Any]) -> int:
        """Count a microbatch's tokens, and return the operations that the whole model spends on them."""
        if self.flops_a_token is None:
            weights = self.job.models[model].weights
            multiplied = [w for w in weights if not isinstance(w.owners[0][0], nn.Embedding)]
            self.flops_a_token = 6 * sum(weight.shape.numel() for weight in multiplied)
        tokens = inputs.get(getattr(model, "main_input_name", "input_ids"))
        count = tokens.numel() if hasattr(tokens, "numel") else 0  # type: ignore[union-attr]
        self.num_tokens += count
        return count * self.flops_a_token

    def headline(self) -> dict[str, float]:
        """The largest rank's memory, and the tokens a second of all replicas since the last log. Collective."""
        statistics, topology = self.job.engine.statistics, self.job.topology
        sizes = {
            "peak_device_gib": statistics.peak_device_bytes(),
            "peak_host_gib": statistics.peak_host_bytes,
            **{f"device_{key}_gib": statistics.peaks[Place.DEVICE][key] for key in (*Kind, "other")},
        }
        tokens = [self.num_tokens * (index == topology.dp.index) for index in range(topology.dp.size)]
        largest = topology.world.largest([*sizes.values(), *tokens], "the memory statistics")
        seconds, self.num_tokens, self.since = time.perf_counter() - self.since, 0, time.perf_counter()
        memory = {key: round(size / 2**30, 4) for key, size in zip(sizes, largest, strict=False)}
        return {"tokens_per_second": round(sum(largest[len(sizes) :]) / seconds, 1), **memory}

    def on_train_end(self, args: Any, *_: Any, model: Any = None, **__: Any) -> None:
        job = self.job
        ranks = job.topology.world.collect(job.engine.statistics.of_this_rank(), "the memory report")
        if job.topology.world.index == 0:
            report = {
                "version": REPORT_VERSION,
                "model": getattr(model, "name_or_path", "") or type(model).__name__,
                "layout": layout_of(job),
                "predicted": job.estimate and job.estimate.as_report(),
                "ranks": ranks,
            }
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            write_json(Path(args.output_dir) / REPORT_NAME, report)


def layout_of(job: Job) -> dict[str, Any]:
    settings, pipeline = job.settings, job.engine.pipeline
    return {
        "tp_degree": settings.tp,
        "pp_degree": settings.pp,
        "dp_degree": job.topology.dp.size,
        "zero_stage": settings.stage,
        "placement": settings.placement,
        "schedule": pipeline.schedule if pipeline else None,
        "sequence_parallel": bool(settings.sequence_parallel),
    }


def _without_numbers(name: str) -> str:
    return ".".join(re.sub(r"\.\d+\b", ".*", name).removesuffix(".weight").split(".")[-2:])


def _tensor_parallel_rows(model: ShardedModel) -> Iterator[tuple[str, str]]:
    sizes: Counter[str] = Counter()
    for weight in model.weights:
        sizes[_without_numbers(weight.name)] += 0 if weight.split else weight.shape.numel()
    share = sizes.total() / max(sum(weight.shape.numel() for weight in model.weights), 1)
    yield (
        "Replicated over tp",
        f"{share:.2%} of the weights: {', '.join(name for name, n in sizes.most_common(4) if n)}",
    )
    if slow := Counter(type(region.module).__name__ for region in model.regions if region.mode == Mode.GATHERED):
        yield "Gathered (slower)", ", ".join(f"{count} x {name}" for name, count in slow.items())


def announce(job: Job, model: nn.Module, args: Any, global_batch: int) -> None:
    engine, sharded, layout = job.engine, job.models[model], layout_of(job)
    num_microbatches, device = args.gradient_accumulation_steps, engine.device
    if job.topology.world.index:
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
    if job.settings.tp > 1:
        rows += _tensor_parallel_rows(sharded)
    if engine.pipeline:
        rows.append(("Stages", f"layers cut at {list(sharded.cut.bounds[1:-1])}, {engine.pipeline.schedule}"))
        _warn_if_idle(engine.pipeline.schedule, job.settings.pp, num_microbatches)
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


class StopSignal:
    """Notes a SIGTERM, so that the step can end and be saved."""

    EXIT_STATUS = 128 + signal.SIGTERM

    def __init__(self) -> None:
        self.is_set = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.is_set = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_set", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
