"""The longest row that fits, over the layouts that the settings allow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from colo_plugin.config import Settings
from colo_plugin.params.structure import ModelStructure
from colo_plugin.planner.estimate import Estimate, Estimator
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.layouts import Layouts, keeps_batch

STEP = 1024  # tokens
MOST_TOKENS = 2**30  # ends the search for a model in which nothing is known to grow with the row


class LongestRow(NamedTuple):
    length: int
    estimate: Estimate


def _frugal(layouts: Layouts, degrees: Settings, work: Workload) -> Iterator[Settings]:
    """The variants that may hold least: with the most sharding, and each row split as far as it goes."""
    variants = list(layouts.variants(degrees))
    highest = max(settings.zero for settings in variants)
    for settings in variants:
        is_most_sharded = settings.zero == highest and settings.zero_shard_degree == degrees.zero_shard_degree
        if is_most_sharded and settings.schedule in (degrees.schedule, "1f1b"):
            cp = layouts.cp_degrees(settings)[-1]
            offloading = itertools.product(layouts.placements(settings), layouts.activation_offloads(settings, work))
            for placement, offloads_activations in offloading:
                yield replace(settings, cp_degree=cp, placement=placement, offload_activations=offloads_activations)


def _beyond(length: int, estimator: Estimator, settings: Settings) -> LongestRow | None:
    """This layout's longest row, if it is longer than `length`."""
    found = None
    too_long = MOST_TOKENS
    trial = length + STEP
    while length < trial < too_long:
        estimate = estimator.for_length(trial).estimate(settings)
        if estimate.fits(estimator.hardware):
            found = LongestRow(trial, estimate)
            length = trial
        else:
            too_long = trial
        trial = min(2 * length, (length + too_long) // 2 // STEP * STEP)
    return found


def longest_row(structure: ModelStructure, given: Settings, work: Workload, hardware: Hardware) -> LongestRow | None:
    """In a microbatch of as many rows as `work` has. Of layouts that tie, the one that asks least is given."""
    layouts = Layouts(structure, given, hardware)
    best = None
    for degrees in layouts.degrees():
        estimator = Estimator(layouts.shape(degrees), degrees, work, hardware)
        for settings in _frugal(layouts, degrees, work):
            if keeps_batch(settings, work, hardware):
                best = _beyond(best.length if best else 0, estimator, settings) or best
    return best
