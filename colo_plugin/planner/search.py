"""Lists every layout that the settings allow, fastest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from colo_plugin.comm.dims import GRADIENT, ZERO, ParallelDims, divisors, layout_problems
from colo_plugin.config import Settings
from colo_plugin.params.structure import ModelStructure
from colo_plugin.pipeline.partition import pipeline_problems
from colo_plugin.planner.estimate import Estimate, Estimator
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import ModelShape

# Each of these asks more of the model and the script, so it has to be clearly faster to win.
SPLIT_HANDICAP = 1.05
OPTION_HANDICAP = 1.01


def _is_possible(structure: ModelStructure, settings: Settings, hardware: Hardware) -> bool:
    return not layout_problems(settings, hardware.num_devices) and not pipeline_problems(structure, settings)


def _degrees(structure: ModelStructure, given: Settings, hardware: Hardware) -> Iterator[Settings]:
    if not given.leaves_layout_open:
        yield given
        return
    for tp in divisors(hardware.per_machine):
        for pp in divisors(hardware.num_devices // tp):
            settings = replace(given, tp_degree=tp, pp_degree=pp, zero_stage=1 if given.zero_shard_degree else 0)
            if _is_possible(structure, settings, hardware):
                yield settings


def _variants(
    structure: ModelStructure, degrees: Settings, given: Settings, work: Workload, hardware: Hardware
) -> Iterator[Settings]:
    if not given.leaves_layout_open:
        yield given
        return
    may_split_sequence = given.sequence_parallel is None and degrees.tp > 1 and degrees.cp == 1
    sequence = [None, True] if may_split_sequence else [given.sequence_parallel]
    for sharded, splits_sequence in itertools.product(_zero(degrees, hardware), sequence):
        yield from _schedules(structure, replace(sharded, sequence_parallel=splits_sequence), hardware)


def _schedules(structure: ModelStructure, settings: Settings, hardware: Hardware) -> Iterator[Settings]:
    """Not `gpipe`, which is no faster than `1f1b` and holds more."""
    if settings.pp == 1 or settings.schedule:
        yield settings
        return
    # `zero-bubble` is left out where a postponed weight gradient would hold a buffer that ZeRO or offloading frees.
    for schedule in sorted({"1f1b", "interleaved", settings.pick_schedule(recomputes=False)}):
        if _is_possible(structure, scheduled := replace(settings, schedule=schedule), hardware):
            yield scheduled


def _zero(degrees: Settings, hardware: Hardware) -> Iterator[Settings]:
    """Each ZeRO stage. On several machines, those that communicate every microbatch are also tried inside one."""
    dims = ParallelDims.of(degrees, hardware.num_devices)
    highest = 2 if dims.pp > 1 else 3
    within_machine = hardware.per_machine // dims.stride(ZERO[-1])
    averaged = dims.size(*GRADIENT)
    can_be_hybrid = degrees.zero_shard_degree is None and within_machine in divisors(averaged)[1:-1]
    for zero_stage in range(degrees.zero, highest + 1) if averaged > 1 else [degrees.zero]:
        yield replace(degrees, zero_stage=zero_stage)
        if can_be_hybrid and zero_stage >= 2:
            yield replace(degrees, zero_stage=zero_stage, zero_shard_degree=within_machine)


def _suits_offloading(settings: Settings, given: Settings) -> bool:
    return settings.schedule != "zero-bubble" or given.schedule is not None


def _cost(estimate: Estimate) -> float:
    settings = estimate.settings
    options = settings.offloads + bool(settings.sequence_parallel) + (settings.zero > 1)
    options += bool(settings.zero_shard_degree) + (settings.schedule == "interleaved")
    return estimate.seconds * SPLIT_HANDICAP ** ((settings.tp > 1) + (settings.pp > 1)) * OPTION_HANDICAP**options


def estimate_layouts(structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware) -> list[Estimate]:
    """Those that do not fit are listed too, each beside its offloading twin."""
    shapes: dict[int, ModelShape] = {}
    estimates: list[Estimate] = []
    may_offload = given.leaves_layout_open and given.placement is None and hardware.can_offload
    for degrees in _degrees(structure, given, hardware):
        if degrees.tp not in shapes:
            shapes[degrees.tp] = ModelShape(structure, degrees.tp)
        estimator = Estimator(shapes[degrees.tp], degrees, work, hardware)
        for settings in _variants(structure, degrees, given, work, hardware):
            estimates.append(estimator.estimate(settings))
            if may_offload and not estimates[-1].fits(hardware) and _suits_offloading(settings, given):
                estimates.append(estimator.estimate(replace(settings, placement="auto")))
    return sorted(estimates, key=_cost)


def name_of(settings: Settings) -> str:
    section = settings.as_section()
    shown: tuple[str, ...] = ("tp_degree", "pp_degree", "cp_degree", "ep_degree", "zero_stage", "zero_shard_degree")
    shown += ("placement", "offload_activations", "schedule", "sequence_parallel")
    return ", ".join(f"{key}={section[key]}" for key in shown if key in section)
