"""Lists the layouts that the settings allow, fastest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from colo_plugin.config import Settings
from colo_plugin.params.structure import ModelStructure
from colo_plugin.planner.estimate import Estimate, Estimator
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.layouts import Layouts
from colo_plugin.zero.pager import MARGIN

# Each of these asks more of the model and the script, so it has to be clearly faster to win.
SPLIT_HANDICAP = 1.05
LONG_ROW_HANDICAP = 1.10
OPTION_HANDICAP = 1.01
LONG_ROW = 16384  # tokens. Shorter rows get cp or offloaded activations only if nothing else fits.
WORTHWHILE_SHARE = 0.85  # of a better layout's device memory, at or under which a variant of it is worth listing

Allows = Callable[[Settings], bool]


def _is_at_the_brink(estimate: Estimate, hardware: Hardware) -> bool:
    """With the model offloaded, its activations still leave less than the margin that the pager wants."""
    activations = estimate.least_device_bytes - estimate.least_model_bytes
    return estimate.settings.offloads and estimate.least_model_bytes + MARGIN * activations > hardware.device_bytes


def _cost(estimate: Estimate, hardware: Hardware) -> float:
    settings = estimate.settings
    splits = (settings.tp > 1) + (settings.pp > 1) + (settings.ep > 1)
    for_long_rows = (settings.cp > 1) + bool(settings.offload_activations) + _is_at_the_brink(estimate, hardware)
    options = settings.offloads + bool(settings.sequence_parallel) + (settings.zero > 1)
    options += bool(settings.zero_shard_degree) + (settings.schedule == "interleaved")
    return estimate.seconds * SPLIT_HANDICAP**splits * LONG_ROW_HANDICAP**for_long_rows * OPTION_HANDICAP**options


def _placed(layouts: Layouts, estimator: Estimator, settings: Settings) -> Iterator[Estimate]:
    """A layout, and if it does not fit, its offloading twin."""
    for placement in layouts.placements(settings):
        yield (estimate := estimator.estimate(replace(settings, placement=placement)))
        if estimate.fits(estimator.hardware):
            return


def _for_long_rows(layouts: Layouts, estimator: Estimator, settings: Settings, allows: Allows) -> Iterator[Estimate]:
    """Its twins with and without offloaded activations, each with the least cp that fits, or else with the most."""
    work, hardware = estimator.work, estimator.hardware
    for offloads_activations in layouts.activation_offloads(settings, work):
        twins = [
            twin
            for cp in layouts.cp_degrees(settings)
            if (twin := replace(settings, cp_degree=cp, offload_activations=offloads_activations)) != settings
            and allows(twin)
        ]
        if not twins:
            continue
        best = estimator.estimate(twins.pop())
        while twins and best.fits(hardware) and (less := estimator.estimate(twins.pop())).fits(hardware):
            best = less
        yield best


def estimate_layouts(
    structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware, allows: Allows = lambda _: True
) -> list[Estimate]:
    """Those that do not fit are listed too. `allows` rules out choices, and is not asked if the layout is given."""
    layouts = Layouts(structure, given, hardware)
    estimators = [(each, Estimator(layouts.shape(each), each, work, hardware)) for each in layouts.degrees()]
    tried = [
        (estimator, estimate)
        for degrees, estimator in estimators
        for settings in layouts.variants(degrees)
        for estimate in _placed(layouts, estimator, settings)
    ]
    estimates = [estimate for _, estimate in tried if not given.leaves_layout_open or allows(estimate.settings)]
    if work.length >= LONG_ROW or not any(estimate.fits(hardware) for estimate in estimates):
        for estimator, estimate in tried:
            is_enough = estimate.fits(hardware) and allows(estimate.settings)
            if estimate.has_room_for_model(hardware) and not is_enough:
                estimates += _for_long_rows(layouts, estimator, estimate.settings, allows)
    return sorted(estimates, key=lambda estimate: _cost(estimate, hardware))


def without_near_duplicates(estimates: list[Estimate]) -> list[Estimate]:
    """Of layouts with the same degrees, a later one stays only if it takes clearly less of the device."""
    kept = []
    least: dict[tuple[int, ...], int] = {}
    for estimate in estimates:
        settings = estimate.settings
        degrees = (settings.tp, settings.pp, settings.cp, settings.ep)
        if degrees not in least or estimate.device_bytes <= WORTHWHILE_SHARE * least[degrees]:
            least[degrees] = estimate.device_bytes
            kept.append(estimate)
    return kept
