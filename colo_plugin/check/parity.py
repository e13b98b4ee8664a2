"""Trains a small copy of a model with and without the plugin, and compares every parameter's update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import colo_plugin.hf.trainer.trainer  # noqa: F401  (once, before any fork)
from colo_plugin.check.forking import RankFailed, run_forked
from colo_plugin.check.miniature import VOCABULARY, build_model, shrink_config
from colo_plugin.hf.plugin import ColoPlugin, gather_model
from colo_plugin.ops.anatomy import count_elements
from colo_plugin.tensor_parallel.region import Mode

Layouts = Mapping[str, tuple[int, dict[str, Any]]]  # the number of ranks, and the plugin's settings
DEFAULT_LAYOUTS: Layouts = {"tp": (2, {"tp_degree": 2}), "pp": (2, {"pp_degree": 2}), "ZeRO-3": (2, {"zero_stage": 3})}
NUM_STEPS, NUM_MICROBATCHES, LENGTH = 2, 2, 11
MOST_PARAMETERS = 40_000_000
TOLERANCE = 2e-3
SECONDS = 90


class Outcome(StrEnum):
    EXACT = "exact"
    REFUSED = "refused"
    NOT_BUILDABLE = "not buildable at a small size"
    FAILED = "failed"  # with an error, or at the time limit
    WRONG = "WRONG"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str
    share: float = 1.0  # of the weights, on the rank that holds the most


def _first_line(error: object) -> str:
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip() and not line.endswith("this job:")]
    return " ".join(lines[:2])[:240]


def _train(model: nn.Module, num_ranks: int, settings: dict[str, Any] | None, on_gpus: bool, folder: Path) -> Any:
    dp = num_ranks // ((settings or {}).get("tp_degree", 1) * (settings or {}).get("pp_degree", 1))
    ids = torch.randint(
        3, VOCABULARY - 1, (NUM_STEPS * NUM_MICROBATCHES * 2, LENGTH), generator=torch.Generator().manual_seed(0)
    )
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in ids]
    # Under plain SGD, an update is the gradient itself, with no scale that the optimizer could hide.
    args = TrainingArguments(
        str(folder), use_cpu=not on_gpus, max_steps=NUM_STEPS, optim="sgd", learning_rate=0.05,
        lr_scheduler_type="constant",
        per_device_train_batch_size=2, gradient_accumulation_steps=NUM_MICROBATCHES // dp, save_strategy="no",
        report_to=[], disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    args._n_gpu = min(args.n_gpu, 1)
    plugins = {} if settings is None else {"plugins": [ColoPlugin(**settings)]}
    trainer = Trainer(model, args, train_dataset=rows, **plugins)
    trainer.train()
    held, num_gathered = 0, 0
    if settings is not None:
        held = sum(chunk.stored.payload.numel() for chunk in trainer.colo.engine.store.chunks)
        regions = trainer.colo.models[model].regions
        num_gathered = sum(region.mode == Mode.GATHERED and region.was_probed for region in regions)
    return {name: p.detach().cpu() for name, p in gather_model(model).named_parameters()}, held, num_gathered


def _compare(start: dict[str, Any], want: dict[str, Any], results: list[Any]) -> Verdict:
    got, share = results[0][0], max(held for _, held, _ in results) / sum(p.numel() for p in start.values())
    updates = {name: float((want[name] - start[name]).norm()) for name in want}
    worst, floor = 0.0, 1e-6 * max(updates.values())
    for name, update in updates.items():
        error, rounding = float((got[name] - want[name]).norm()), 1e-6 * float(want[name].norm()) + floor
        if not error <= TOLERANCE * update + rounding:
            return Verdict(Outcome.WRONG, f"{name} is off by {error:.1e} in an update of {update:.1e}.")
        worst = max(worst, error / (update + rounding / TOLERANCE))
    slow = f" {results[0][2]} blocks run gathered, which is slower." if results[0][2] else ""
    return Verdict(
        Outcome.EXACT, f"Updates agree within {worst:.0e}; a rank holds {share:.0%} of the weights.{slow}", share
    )


def check_config(config: Any, layouts: Layouts, on_gpus: bool = False) -> Iterator[tuple[str, Verdict]]:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    try:
        small = shrink_config(config, max(4, *(2 * settings.get("pp_degree", 1) for _, settings in layouts.values())))
        with torch.device("meta"):
            if (size := count_elements(build_model(small))) > MOST_PARAMETERS:
                raise ValueError(f"it still has {size / 1e6:.0f} million parameters")
        torch.manual_seed(0)
        model = build_model(small)
        ((want, *_),) = run_forked(1, partial(_train, model, 1, None, on_gpus), SECONDS)
        start = {name: parameter.detach() for name, parameter in model.named_parameters()}
        if not all(p.isfinite().all() for p in want.values()) or all(map(torch.equal, want.values(), start.values())):
            raise ValueError("the stock Trainer learns nothing, or NaNs")
    except Exception as error:  # any model's own code may raise anything
        yield from ((name, Verdict(Outcome.NOT_BUILDABLE, _first_line(error))) for name in layouts)
        return
    for name, (num_ranks, settings) in layouts.items():
        try:
            yield (
                name,
                _compare(
                    start, want, run_forked(num_ranks, partial(_train, model, num_ranks, settings, on_gpus), SECONDS)
                ),
            )
        except RankFailed as failure:
            is_refusal = failure.kind == "Refusal"
            yield (
                name,
                Verdict(
                    Outcome.REFUSED if is_refusal else Outcome.FAILED,
                    _first_line(failure.message if is_refusal else failure),
                ),
            )
