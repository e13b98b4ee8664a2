"""Trains a small copy of a model with and without the plugin, and compares every parameter's update."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from colo_plugin.check.forking import RankFailed, run_forked
from colo_plugin.check.miniature import build_model, has_experts, has_optional_vision, shrink_config
from colo_plugin.check.rows import Row, image_rows, takes_images, text_rows, with_padding
from colo_plugin.check.training import NUM_STEPS, ROWS_A_MICROBATCH, Task, count_replicas, train, weights_dtype
from colo_plugin.check.verdict import Outcome, Reference, Trained, Verdict, Weights

Layout = tuple[int, dict[str, Any]]  # the number of ranks, and the plugin's settings
Layouts = Mapping[str, Layout]
DEFAULT_LAYOUTS: Layouts = {
    "tp": (2, {"tp_degree": 2}),
    "pp": (2, {"pp_degree": 2}),
    "ZeRO-3": (2, {"zero_stage": 3}),
    "cp": (2, {"cp_degree": 2, "zero_stage": 0}),
    "ep": (2, {"ep_degree": 2, "zero_stage": 0}),
}
MOST_PARAMETERS = 40_000_000
SECONDS = 90
SECONDS_ON_GPUS = 600  # hub kernels may have to be fetched and compiled


def default_layouts(config: Any) -> Layouts:
    """ep is among them only for a model that has experts."""
    return {name: layout for name, layout in DEFAULT_LAYOUTS.items() if name != "ep" or has_experts(config)}


def shrink_layout(num_ranks: int, section: Mapping[str, Any]) -> Layout:
    """The same kinds of communication on fewer ranks: two groups of two ranks show all that more would."""
    settings = {"tp_degree": 1, **section}
    settings.pop("pp_cuts", None)  # they were chosen for the full depth
    # Each of these degrees divides the same ranks, those that average gradients, into groups.
    averaged = count_replicas(num_ranks, settings) * settings.get("cp_degree", 1)
    degrees = {key: settings[key] for key in ("zero_shard_degree", "cp_degree", "ep_degree") if key in settings}
    num_groups = {key: min(averaged // degree, 2) for key, degree in degrees.items()}
    small = max([min(averaged, 2), *(min(degree, 2) * num_groups[key] for key, degree in degrees.items())])
    settings |= {key: small // num_groups[key] for key, degree in degrees.items() if degree > 1}
    return num_ranks // averaged * small, settings


def check_config(
    config: Any, layouts: Layouts, on_gpus: bool = False, dtype: torch.dtype = torch.float32
) -> Iterator[tuple[str, Verdict]]:
    """A verdict for each layout. Models run only in forked processes, since CUDA and autograd survive no fork."""
    torch.set_num_threads(1)  # nor does a thread pool
    get_checkpoint_conversion_mapping(config.model_type)  # or each fork would compile its thousand patterns
    with tempfile.TemporaryDirectory() as folder:
        try:
            task, reference, note = _prepare(config, layouts, on_gpus, dtype, Path(folder))
        except Exception as error:  # any model's own code may raise anything
            yield from ((name, Verdict(Outcome.NOT_BUILDABLE, _first_line(error))) for name in layouts)
            return
        for name, (num_ranks, settings) in layouts.items():
            try:
                verdict = reference.judge(_run(task, dtype, num_ranks, settings))
            except RankFailed as failure:
                if failure.kind == "Refusal":
                    verdict = Verdict(Outcome.REFUSED, _first_line(failure.message))
                else:
                    verdict = Verdict(Outcome.FAILED, _first_line(failure))
            yield name, verdict._replace(detail=verdict.detail + note)


def _prepare(
    config: Any, layouts: Layouts, on_gpus: bool, dtype: torch.dtype, folder: Path
) -> tuple[Task, Reference, str]:
    """The saved copy and its rows, the stock Trainer's results, and what a vision-language model is trained on."""
    if not has_optional_vision(config):
        return _prepare_model(config, layouts, on_gpus, dtype, folder, with_vision=False)
    try:
        return _prepare_model(config, layouts, on_gpus, dtype, folder / "vision", with_vision=True)
    except Exception:  # its text model may still shrink
        task, reference, _ = _prepare_model(config, layouts, on_gpus, dtype, folder / "text", with_vision=False)
        return task, reference, " The copy had no vision tower."


def _prepare_model(
    config: Any, layouts: Layouts, on_gpus: bool, dtype: torch.dtype, folder: Path, with_vision: bool
) -> tuple[Task, Reference, str]:
    is_rounded = dtype != torch.float32
    depth = max(4, *(2 * settings.get("pp_degree", 1) for _, settings in layouts.values()))
    # Rounding flips a router's close calls, which would look like a fault.
    small = shrink_config(config, depth, routes_to_all_experts=is_rounded)
    with torch.device("meta"):
        skeleton = build_model(small, with_vision=with_vision)
    if (size := sum(weight.numel() for weight in skeleton.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it still has {size / 1e6:.0f} million parameters")

    num_microbatches = max(2, *(count_replicas(*layout) for layout in layouts.values()))
    num_rows = NUM_STEPS * num_microbatches * ROWS_A_MICROBATCH
    ((start, rows),) = run_forked(1, lambda _: _save_copy(small, with_vision, dtype, num_rows, folder), SECONDS)
    task = Task(type(skeleton), folder, rows, on_gpus, magnifies_last_step=is_rounded)
    (exact,) = _run(task, torch.float32)
    (rounded,) = _run(task, dtype) if is_rounded else [exact]
    note = ""
    if takes_images(skeleton):
        note = " The rows had images." if "pixel_values" in rows[0] else " The rows had text only."
    return task, Reference(start, exact, rounded), note


def _save_copy(
    config: Any, with_vision: bool, dtype: torch.dtype, num_rows: int, folder: Path
) -> tuple[Weights, list[Row]]:
    torch.manual_seed(0)
    model: Any = build_model(config, with_vision=with_vision)
    for weight in model.parameters():
        if takes_images(model) and weight.dim() > 1 and not weight.any():
            weight.data.normal_(std=0.02)  # a projector that starts at zero would hide the vision tower
        weight.data = weight.data.to(weights_dtype(dtype)).float()  # so that runs in either dtype start alike
    model.save_pretrained(folder)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    return start, with_padding(model, image_rows(model, num_rows) or text_rows(model, num_rows))


def _run(task: Task, dtype: torch.dtype, num_ranks: int = 1, settings: dict[str, Any] | None = None) -> list[Trained]:
    seconds = SECONDS_ON_GPUS if task.on_gpus else SECONDS
    return run_forked(num_ranks, partial(train, task, dtype, num_ranks, settings), seconds)


def _first_line(error: object) -> str:
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip() and not line.endswith("this job:")]
    return " ".join(lines[:2])[:240]
