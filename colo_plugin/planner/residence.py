"""Where one rank's weights, gradients and optimizer state lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from colo_plugin.memory.policy import WARMUP_NON_MODEL_SHARE
from colo_plugin.planner.activations import Peak
from colo_plugin.planner.shapes import StageShape
from colo_plugin.zero import casts, pager
from colo_plugin.zero.capacity import Sized
from colo_plugin.zero.chunking import fit_on_device
from colo_plugin.zero.footprint import Footprint, working_bytes

_NOTHING = Footprint(0, 0, 0)


class Residence(NamedTuple):
    """All sizes are bytes."""

    on_device: Footprint
    least_on_device: int  # with as much offloaded as the placement allows
    most_on_host: Footprint = _NOTHING
    stepped_on_host: Footprint = _NOTHING
    missed_weights: int = 0  # uploaded in each forward and each backward pass
    missed_gradient: int = 0  # downloaded in each backward pass


def find_residence(stage: StageShape, placement: str | None, capacity: int, activations: int) -> Residence:
    working = stage.working
    held = Footprint.total([stage.passing, stage.at_rest])
    paged = [(spec, length) for spec, length in stage.chunks if spec.common.is_paged]
    if placement == "cpu":
        on_host = _on_host(paged)
        unpaged = [(spec, length) for spec, length in stage.chunks if not spec.common.is_paged]
        on_device = Footprint.total([working, _at_rest(unpaged)])
        return Residence(on_device, sum(working), on_host, _stepped(paged), _uploaded(paged), on_host.gradient)
    if placement == "auto":
        return _fill_device(stage, paged, held, working, capacity, activations)
    expected = casts.MARGIN * (sum(held) - held.optimizer + activations) + held.optimizer
    kept_casts = stage.cast_bytes if expected + stage.cast_bytes <= capacity else 0
    return Residence(held._replace(weights=held.weights + kept_casts), sum(held))


def offloaded_bytes(peak: Peak, residence: Residence, placement: str | None, capacity: int) -> int:
    """Of the activations. Under `auto`, they stay in the room that the model leaves."""
    if placement != "auto":
        return peak.movable
    spare = capacity - sum(residence.on_device) - int(peak.staying * pager.MARGIN)
    return max(peak.movable - max(spare, 0), 0)


def _fill_device(
    stage: StageShape, paged: Sequence[Sized], held: Footprint, working: Footprint, capacity: int, activations: int
) -> Residence:
    """Under `auto`, chunks rest on the device while they fit, and working copies stay in the room that is left."""
    zero_stage, whole = stage.zero_stage, stage.whole
    room = capacity - int(activations * pager.MARGIN)
    away = _left_out(paged, room)
    resting = _at_rest(away)
    gradient = held.gradient - resting.gradient * (zero_stage >= 2)
    optimizer = held.optimizer - resting.optimizer
    stored = stage.at_rest.weights - resting.weights
    copied = [chunk for chunk in paged if chunk[0].common.zero_stage == 3]
    copied += [chunk for chunk in away if chunk[0].common.zero_stage < 3]
    all_copies = sum(spec.footprint(length).weights for spec, length in copied)
    spare = room - stored - optimizer - (gradient if zero_stage >= 2 else working.gradient)
    copies = min(all_copies, max(spare, working.weights))
    gradient = min(gradient, max(room - stored - copies - optimizer, working.gradient))

    on_host = _on_host(away)
    missed_weights = _uploaded(away) if zero_stage == 3 else all_copies - copies
    is_short = room < working_bytes(stage.units, zero_stage)
    missed_gradient = on_host.gradient if zero_stage >= 2 else is_short * (whole.gradient - gradient)
    # The first step leaves most of the device to activations that it has yet to measure.
    at_first = _on_host(_left_out(paged, int(capacity * (1 - WARMUP_NON_MODEL_SHARE))))
    on_device = Footprint(stored + copies, gradient, optimizer)
    most_on_host = max(at_first, on_host, key=sum)
    return Residence(on_device, sum(working), most_on_host, _stepped(away), missed_weights, missed_gradient)


def _left_out(paged: Sequence[Sized], room: int) -> list[Sized]:
    return [chunk for chunk, fits in zip(paged, fit_on_device(paged, room), strict=True) if not fits]


def _at_rest(chunks: Sequence[Sized]) -> Footprint:
    return Footprint.total(spec.at_rest(length) for spec, length in chunks)


def _on_host(chunks: Sequence[Sized]) -> Footprint:
    return Footprint.total(spec.on_host(length) for spec, length in chunks)


def _stepped(chunks: Sequence[Sized]) -> Footprint:
    return _on_host([chunk for chunk in chunks if chunk[0].common.is_trainable])


def _uploaded(chunks: Sequence[Sized]) -> int:
    """This rank's part of their weights, in the dtype in which they are gathered."""
    return sum(
        spec.footprint(length).at_rest(spec.common.zero_stage, spec.num_shards).weights for spec, length in chunks
    )
