"""Where one rank's weights, gradients and optimizer state lie."""

from __future__ import annotations

from typing import NamedTuple

from colo_plugin.planner.shapes import StageShape
from colo_plugin.zero.chunking import fit_on_device
from colo_plugin.zero.footprint import Footprint, working_bytes


class Residence(NamedTuple):
    """All sizes are bytes."""

    on_device: Footprint
    least_on_device: int  # with as much offloaded as the placement allows
    on_host: Footprint = Footprint(0, 0, 0)
    missed_weights: int = 0  # uploaded in each forward and each backward pass
    missed_gradient: int = 0  # downloaded in each backward pass


def find_residence(stage: StageShape, placement: str | None, room: int) -> Residence:
    """`room` is what the activations leave of the device."""
    zero_stage, whole = stage.zero_stage, stage.whole
    largest, typical = stage.units[-1], stage.units[len(stage.units) // 2]
    # A layer in use and one on its way; a gradient being filled and one being reduced.
    working = Footprint(largest.weights + typical.weights, largest.gradient + typical.gradient, 0)
    passing = Footprint(working.weights * (zero_stage == 3), working.gradient * (zero_stage >= 2), 0)
    held = Footprint.total([passing, stage.at_rest])
    if placement not in ("cpu", "auto"):
        return Residence(held, sum(held))

    is_auto = placement == "auto"
    room = room if is_auto else sum(working)
    paged = [(spec, length) for spec, length in stage.chunks if spec.common.is_paged]
    fits = fit_on_device(paged, room) if is_auto else [False] * len(paged)
    on_host = Footprint.total(
        spec.at_rest(length)._replace(gradient=spec.footprint(length).gradient // spec.num_shards)
        for (spec, length), is_on_device in zip(paged, fits, strict=True)
        if not is_on_device
    )
    if zero_stage == 3:
        weights = held.weights - on_host.weights
    else:
        weights = min(whole.weights, max(room - working.gradient, working.weights))
    optimizer = held.optimizer - on_host.optimizer
    gradient = held.gradient - on_host.gradient * (zero_stage >= 2)
    gradient = min(gradient, max(room - weights - optimizer, working.gradient))
    is_short = room < working_bytes(stage.units, zero_stage)
    missed_weights = on_host.weights if zero_stage == 3 or not is_auto else whole.weights - weights
    missed_gradient = on_host.gradient if zero_stage >= 2 or not is_auto else is_short * (whole.gradient - gradient)
    return Residence(Footprint(weights, gradient, optimizer), sum(working), on_host, missed_weights, missed_gradient)
