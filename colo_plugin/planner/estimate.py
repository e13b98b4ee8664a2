"""Memory, traffic and relative speed of one layout."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.planner.activations import Activations
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.residence import find_residence
from colo_plugin.planner.shapes import ModelShape, StageShape
from colo_plugin.planner.timing import Timing

_KINDS = ("parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Estimate:
    """For the rank that needs the most. All sizes are bytes."""

    settings: Settings
    device: dict[str, int]
    host: dict[str, int]
    least_device_bytes: int  # with as much offloaded as the placement allows
    sent_bytes: int  # in a step
    seconds: float
    idle_share: float = 0.0

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def fits(self, hardware: Hardware) -> bool:
        has_host_room = hardware.host_bytes is None or self.host_bytes * hardware.per_machine <= hardware.host_bytes
        return self.least_device_bytes <= hardware.device_bytes and has_host_room

    def as_report(self) -> dict[str, Any]:
        return {"peak_device_bytes": self.device_bytes, "device": self.device, "host_bytes": self.host_bytes}


class Estimator:
    """For layouts that agree in their tp and pp degrees."""

    def __init__(self, shape: ModelShape, degrees: Settings, work: Workload, hardware: Hardware) -> None:
        self.shape = shape
        self.work = work
        self.hardware = hardware
        self.head_cost = self._timing(degrees).head_cost() if degrees.pp > 1 else None
        self._stages: dict[Hashable, list[StageShape]] = {}

    def _timing(self, settings: Settings) -> Timing:
        return Timing(Activations(self.shape, settings, self.work, self.hardware), settings, self.hardware)

    def _stages_of(self, settings: Settings) -> list[StageShape]:
        dims = ParallelDims.of(settings, self.hardware.num_devices)
        key = (dims, settings.zero, settings.offloads, settings.virtual_stages_per_rank)
        if key not in self._stages:
            self._stages[key] = self.shape.stages(settings, dims, self.work)
        return self._stages[key]

    def estimate(self, settings: Settings) -> Estimate:
        """Its settings carry the head's cost, so that training cuts a pipeline where the estimate did."""
        settings = replace(settings, head_cost=self.head_cost)
        timing = self._timing(settings)
        devices, hosts, least, times = [], [], [], []
        for stage in self._stages_of(settings):
            other = timing.activations.peak(stage)
            residence = find_residence(stage, settings.placement, self.hardware.device_bytes, other)
            devices.append(dict(zip(_KINDS, residence.on_device, strict=True), other=other))
            hosts.append(dict(zip(_KINDS, residence.most_on_host, strict=True)))
            least.append(other + residence.least_on_device)
            times.append(timing.of_stage(stage, residence))
        sent_bytes = int(max(time.sent_bytes for time in times))
        return Estimate(settings, _largest(devices), _largest(hosts), max(least), sent_bytes, *timing.of_step(times))


def _largest(ranks: list[dict[str, int]]) -> dict[str, int]:
    return max(ranks, key=lambda sizes: sum(sizes.values()))
