"""Lists every layout that the settings allow, fastest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from colo_plugin.config import Settings
from colo_plugin.ops.anatomy import Anatomy
from colo_plugin.pipeline.cut import pipeline_problems
from colo_plugin.planner.estimate import Estimate, Estimator
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import ModelShape

# Each of these asks more of the model and the script, so it has to be clearly faster to win.
SPLIT_HANDICAP = 1.05
OPTION_HANDICAP = 1.01


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _degrees(anatomy: Anatomy, given: Settings, hardware: Hardware) -> Iterator[Settings]:
    if not given.leaves_layout_open:
        yield given
        return
    for tp in _divisors(hardware.per_machine):
        for pp in _divisors(hardware.num_devices // tp):
            settings = replace(given, tp_degree=tp, pp_degree=pp, zero_stage=0)
            if not settings.layout_problems(hardware.num_devices) and not pipeline_problems(anatomy, settings):
                yield settings


def _variants(degrees: Settings, given: Settings, dp: int, work: Workload, hardware: Hardware) -> Iterator[Settings]:
    if not given.leaves_layout_open:
        yield given
        return
    stages = [0] if dp == 1 else range(3 if degrees.pp > 1 else 4)
    placements = [given.placement, *(["auto"] if given.placement is None and hardware.can_offload else [])]
    sequence = [None, True] if given.sequence_parallel is None and degrees.tp > 1 else [given.sequence_parallel]
    for stage, placement, splits_sequence in itertools.product(stages, placements, sequence):
        settings = replace(degrees, zero_stage=stage, placement=placement, sequence_parallel=splits_sequence)
        yield replace(settings, schedule=settings.pick_schedule(work.recomputes)) if settings.pp > 1 else settings


def _cost(estimate: Estimate) -> float:
    settings = estimate.settings
    options = settings.offloads + bool(settings.sequence_parallel) + (settings.stage > 1)
    return estimate.seconds * SPLIT_HANDICAP ** ((settings.tp > 1) + (settings.pp > 1)) * OPTION_HANDICAP**options


def estimate_layouts(anatomy: Anatomy, given: Settings, work: Workload, hardware: Hardware) -> list[Estimate]:
    """Those that do not fit are listed too."""
    shapes: dict[int, ModelShape] = {}
    estimates: list[Estimate] = []
    for degrees in _degrees(anatomy, given, hardware):
        if degrees.tp not in shapes:
            shapes[degrees.tp] = ModelShape(anatomy, degrees.tp)
        estimator = Estimator(shapes[degrees.tp], degrees, work, hardware)
        estimates += map(estimator.estimate, _variants(degrees, given, estimator.dp, work, hardware))
    return sorted(estimates, key=_cost)


def name_of(settings: Settings) -> str:
    section = settings.as_section()
    shown = ("tp_degree", "pp_degree", "zero_stage", "placement", "schedule", "sequence_parallel")
    return ", ".join(f"{key}={section[key]}" for key in shown if key in section)
