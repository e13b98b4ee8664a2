"""Refuses model data that the device or the host cannot hold, before it is made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.memory.device import Device
from colo_plugin.memory.host import require_host_memory
from colo_plugin.zero.chunking import ChunkSpec
from colo_plugin.zero.footprint import Footprint

Sized = tuple[ChunkSpec, int]  # with its length on this rank


def resting_bytes(chunks: Iterable[Sized]) -> int:
    return sum(sum(spec.at_rest(length)) for spec, length in chunks)


def require_room_to_load(chunks: Sequence[Sized], device: Device, offloads: bool) -> None:
    """Optimizer state is not counted, since evaluation and SGD have none."""
    needed = device.model_bytes()
    by_unit: Counter[str | None] = Counter()
    for spec, length in chunks:
        if spec.common.is_paged:
            whole = spec.footprint(length)
            by_unit[spec.common.unit] += whole.weights + whole.gradient
        if not (spec.common.is_paged and offloads):
            needed += spec.at_rest(length).weights
    needed += max(by_unit.values(), default=0)
    device.require(needed, "the weights that stay on the device and the largest layer")


def require_room_on_host(chunks: Iterable[Sized], device: Device, placement: str | None, with_adam: bool) -> None:
    """`auto` is given the benefit of a device that holds nothing else."""
    held = Footprint.total(spec.on_host(length) for spec, length in chunks if spec.common.is_paged)
    needed = sum(held) if with_adam else held.weights
    what = "the weights, gradients and optimizer state" if with_adam else "the weights"
    require_host_memory(needed - device.capacity * (placement == "auto"), ranks_per_machine(), what)
