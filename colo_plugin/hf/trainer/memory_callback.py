"""Memory and speed in the Trainer's logs, and the report at the end."""

from __future__ import annotations

import logging
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from colo_plugin.checkpoint.files import write_json
from colo_plugin.engine.statistics import REPORT_NAME, REPORT_VERSION
from colo_plugin.expert_parallel import load
from colo_plugin.hf.session import Session
from colo_plugin.memory.device import Kind, Place
from colo_plugin.params.four_bit import NESTED, SCALES
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
_DETAILS = (
    "peak_host_gib", *(f"device_{key}_gib" for key in (*Kind, "other")),
    "expert_imbalance", "expert_rank_imbalance", "experts_unused",
)  # fmt: skip


@contextmanager
def printing_briefly(callbacks: Iterable[TrainerCallback]) -> Iterator[None]:
    """The console's line leaves out the details, which still reach trackers, other callbacks and `log_history`."""

    def print_briefly(on_log: Any, *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
        brief = {key: value for key, value in logs.items() if key not in _DETAILS}
        return on_log(*args, logs=brief if len(brief) < len(logs) else logs, **kwargs)

    with Patches() as patches:
        for callback in callbacks:
            if type(callback) in (PrinterCallback, ProgressCallback):
                patches.set(callback, "on_log", partial(print_briefly, callback.on_log))
        yield


class MemoryCallback(TrainerCallback):
    """Counts tokens between logs, and reads the engine's statistics."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.num_tokens = 0
        self.since = time.perf_counter()
        self.flops_a_token: int | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.num_tokens = 0
        self.since = time.perf_counter()
        self.flops_a_token = None

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.session.ensure_engine().statistics.start_step()

    def count_tokens(self, model: nn.Module, inputs: Any) -> int:
        """Count a microbatch's tokens, and return the operations that the whole model spends on them."""
        if self.flops_a_token is None:
            params = self.session.models[model].params
            multiplied = [param for param in params if not isinstance(param.owners[0][0], nn.Embedding)]
            multiplied = [param for param in multiplied if param.owners[0][1] not in (SCALES, NESTED)]
            self.flops_a_token = 6 * sum(param.spec.matrix_shape.numel() for param in multiplied)
        # Other batches, such as a list of prompts, have no tokens yet.
        tokens = inputs.get(getattr(model, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
        count = tokens.numel() if hasattr(tokens, "numel") else 0  # type: ignore[union-attr]
        self.num_tokens += count
        return count * self.flops_a_token

    def headline(self) -> dict[str, float]:
        """The largest rank's memory, and the tokens a second of all replicas since the last log. Collective."""
        statistics, mesh = self.session.ensure_engine().statistics, self.session.ensure_mesh()
        sizes = {
            "peak_device_gib": statistics.peak_device_bytes(),
            "peak_host_gib": statistics.peak_host_bytes,
            **{f"device_{key}_gib": statistics.peaks[Place.DEVICE][key] for key in (*Kind, "other")},
        }
        tokens = [self.num_tokens * (index == mesh.batch.index) for index in range(mesh.batch.size)]
        largest = mesh.world.all_reduce_max([*sizes.values(), *tokens], "the memory statistics")
        seconds, self.num_tokens, self.since = time.perf_counter() - self.since, 0, time.perf_counter()
        memory = {key: round(size / 2**30, 4) for key, size in zip(sizes, largest, strict=False)}
        balance = load.summarize(self._merged(statistics.expert_load.take_recent()), mesh.ep.size)
        return {"tokens_per_second": round(sum(largest[len(sizes) :]) / seconds, 1), **memory, **balance}

    def _merged(self, counts: load.Counts) -> load.Counts:
        """Over all stages and expert-parallel groups. The ranks of one group have the same counts. Collective."""
        mesh = self.session.ensure_mesh()
        if mesh.ep.size == 1:
            return {}
        is_first = mesh.ep.index == mesh.tp.index == 0
        return load.merge(mesh.world.all_gather_object(counts if is_first else {}, "the experts' load"))

    def on_train_end(self, args: Any, *_: Any, model: Any = None, **__: Any) -> None:
        session = self.session
        engine = session.ensure_engine()
        own = engine.statistics.of_this_rank()
        own["offloaded_activation_bytes"] = engine.stash.pool.nbytes if engine.stash else 0
        ranks = engine.mesh.world.all_gather_object(own, "the memory report")
        experts = self._merged(engine.statistics.expert_load.total)
        if session.ensure_mesh().world.index == 0:
            report = {
                "version": REPORT_VERSION,
                "model": str(getattr(model, "name_or_path", "") or type(model).__name__),
                "layout": layout_of(session),
                "predicted": session.estimate and session.estimate.as_report(),
                "ranks": ranks,
                "experts": [
                    {"name": name, "rows": rows, "rows_by_rank": load.rows_by_rank(rows, session.settings.ep)}
                    for name, rows in experts.items()
                ],
            }
            path = Path(args.output_dir) / REPORT_NAME
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_json(path, report)
            except OSError as error:
                logger.warning(f"[colo] Training ended, but the memory report could not be written to {path}: {error}")
            else:
                command = f"colo report {shlex.quote(str(path.parent))}"
                print(f"[colo] To see where memory and time went, run: {command}", file=sys.stderr, flush=True)


def layout_of(session: Session) -> dict[str, Any]:
    settings, pipeline = session.settings, session.ensure_engine().pipeline
    dims = session.ensure_mesh().dims
    return {
        "tp_degree": settings.tp,
        "pp_degree": settings.pp,
        "dp_degree": dims.dp,
        "cp_degree": dims.cp,
        "ep_degree": dims.ep,
        "zero_stage": settings.zero,
        "zero_shard_degree": dims.dp_shard if dims.dp_shard > 1 and dims.dp_replicate > 1 else None,
        "placement": settings.placement,
        "schedule": pipeline.schedule if pipeline else None,
        "sequence_parallel": bool(settings.sequence_parallel),
        "offload_activations": bool(settings.offload_activations),
    }
