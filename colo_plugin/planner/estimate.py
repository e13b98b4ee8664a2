"""Memory, traffic and relative speed of one layout."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.planner.activations import Activations
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.residence import find_residence, offloaded_bytes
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
    least_model_bytes: int = 0  # the part of `least_device_bytes` that no shorter row would free

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def fits(self, hardware: Hardware) -> bool:
        return hardware.holds(self.least_device_bytes, self.host_bytes)

    def has_room_for_model(self, hardware: Hardware) -> bool:
        """Whether it would fit if activations took nothing."""
        on_host = sum(self.host[kind] for kind in _KINDS)
        return hardware.holds(self.least_model_bytes, on_host)

    def as_report(self) -> dict[str, Any]:
        return {
            "peak_device_bytes": self.device_bytes,
            "device": self.device,
            "host_bytes": self.host_bytes,
            "offloaded_activation_bytes": self.host.get("other", 0),
        }


class Estimator:
    """For layouts that agree in their tp and pp degrees."""

    def __init__(self, shape: ModelShape, degrees: Settings, work: Workload, hardware: Hardware) -> None:
        self.shape = shape
        self.work = work
        self.hardware = hardware
        self.head_cost = self._timing(degrees).head_cost() if degrees.pp > 1 else None
        self._stages: dict[Hashable, list[list[StageShape]]] = {}

    def for_length(self, length: int) -> Estimator:
        """For other rows, with pipelines cut in the same places."""
        other = copy.copy(self)
        other.work = replace(self.work, length=length)
        return other

    def _timing(self, settings: Settings) -> Timing:
        return Timing(Activations(self.shape, settings, self.work, self.hardware), settings, self.hardware)

    def _stages_of(self, settings: Settings) -> list[list[StageShape]]:
        dims = replace(ParallelDims.of(settings, self.hardware.num_devices), cp=1)  # cp changes no weight's place
        key = (dims, settings.zero, settings.offloads, settings.virtual_stages_per_rank)
        if key not in self._stages:
            self._stages[key] = self.shape.stages(settings, dims, self.work)
        return self._stages[key]

    def estimate(self, settings: Settings) -> Estimate:
        """Its settings carry the head's cost, so that training cuts a pipeline where the estimate did."""
        settings = replace(settings, head_cost=self.head_cost)
        timing = self._timing(settings)
        devices, hosts, least, least_of_model, times = [], [], [], [], []
        for alike in self._stages_of(settings):
            stage = alike[0]
            peak = timing.activations.peak(alike)
            residence = find_residence(stage, settings.placement, self.hardware.device_bytes, peak.staying)
            offloaded = offloaded_bytes(peak, residence, settings.placement, self.hardware.device_bytes)
            devices.append(dict(zip(_KINDS, residence.on_device, strict=True), other=sum(peak) - offloaded))
            hosts.append(dict(zip(_KINDS, residence.most_on_host, strict=True)))
            if peak.movable:
                hosts[-1]["other"] = peak.movable
            least.append(peak.staying + residence.least_on_device)
            least_of_model.append(residence.least_on_device)
            times += [timing.of_stage(stage, residence, offloaded / max(peak.movable, 1))] * len(alike)
        seconds, idle_share = timing.of_step(times)
        return Estimate(
            settings,
            _largest(devices),
            _largest(hosts),
            least_device_bytes=max(least),
            sent_bytes=int(max(time.sent_bytes for time in times)),
            seconds=seconds,
            idle_share=idle_share,
            least_model_bytes=max(least_of_model),
        )


def _largest(ranks: list[dict[str, int]]) -> dict[str, int]:
    return max(ranks, key=lambda sizes: sum(sizes.values()))
