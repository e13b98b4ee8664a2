"""Samples each rank's memory, transfers and time. See docs/report.md for the report's format."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import psutil

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.expert_parallel.load import ExpertLoad
from colo_plugin.memory.device import Device, Kind, Place

REPORT_VERSION = 1
REPORT_NAME = "colo_memory.json"
MOST_TIMELINE_POINTS = 600
STEPS_SAMPLED_IN_FULL = 2  # the first with the optimizer's state is the second
SECONDS_BETWEEN_LAYERS = 0.05  # after those, since a sample takes as long as launching a small layer


class Statistics:
    """This rank's peaks over the whole run, and a timeline of its latest step. Sampling never waits for the device."""

    def __init__(self, device: Device, mesh: ParallelMesh) -> None:
        self.device = device
        self.mesh = mesh
        self.process = psutil.Process()
        self.peaks: dict[Place, Counter[str]] = {place: Counter() for place in Place}
        self.peak_host_bytes = 0
        self.timeline: list[dict[str, Any]] = []
        self.last_step: dict[str, Any] = {}
        self.expert_load = ExpertLoad()
        self._num_steps = 0
        self._sampled = 0.0
        self.start_step()

    def start_step(self) -> None:
        self.timeline = []
        self.started = time.perf_counter()
        self.moved_before = Counter(self.device.moved)
        self.waited_before = self._waited()
        self.sample("forward")

    def _waited(self) -> tuple[float, float]:
        """Seconds that the host spent waiting: for other pipeline stages, and for everything else."""
        mesh = self.mesh
        for_stages = sum(group.seconds_waited for group in (mesh.pp, *mesh.tied_groups.values()) if group)
        return for_stages, sum(group.seconds_waited for group in mesh.groups.values() if group is not mesh.pp)

    def sample_layer(self, phase: str) -> None:
        if self._num_steps < STEPS_SAMPLED_IN_FULL or time.perf_counter() > self._sampled + SECONDS_BETWEEN_LAYERS:
            self.sample(phase)

    def sample(self, phase: str) -> None:
        device = self.device
        self._sampled = time.perf_counter()
        resident = self.process.memory_info().rss
        self.peak_host_bytes = max(self.peak_host_bytes, resident)
        now = {place: {kind.value: device.held[place, kind] for kind in Kind} for place in Place}
        now[Place.DEVICE]["other"] = max(device.used() - device.model_bytes(), 0)
        on_host = device.model_bytes(Place.HOST) + (device.used() if device.torch_device.type == "cpu" else 0)
        now[Place.HOST]["other"] = max(resident - on_host, 0)
        for place in Place:
            self.peaks[place] |= Counter(now[place])
        self.timeline.append(
            {"seconds": round(time.perf_counter() - self.started, 4), "phase": phase, **now[Place.DEVICE]}
        )
        if len(self.timeline) > MOST_TIMELINE_POINTS:  # keep the higher of each pair
            pairs = zip(self.timeline[::2], self.timeline[1::2], strict=False)
            self.timeline = [max(pair, key=lambda p: sum(p[key] for key in now[Place.DEVICE])) for pair in pairs]

    def finish_step(self) -> None:
        seconds, moved = time.perf_counter() - self.started, self.device.moved - self.moved_before
        idle, communication = (now - was for now, was in zip(self._waited(), self.waited_before, strict=True))
        self.last_step = {
            "seconds": {
                "compute": max(seconds - idle - communication, 0),
                "communication": communication,
                "idle": idle,
            },
            "host_to_device_bytes": moved[Place.DEVICE],
            "device_to_host_bytes": moved[Place.HOST],
            "timeline": self.timeline,
        }
        self._num_steps += 1
        self.start_step()

    def peak_device_bytes(self) -> int:
        self.device.take_peak()
        return max(self.device.peak, self.peak_host_bytes if not self.device.is_separate else 0)

    def of_this_rank(self) -> dict[str, Any]:
        mesh = self.mesh
        sizes = {place: {str(key): self.peaks[place][key] for key in (*Kind, "other")} for place in Place}
        # What the samples missed of the peak is mostly a layer's temporary tensors, so it counts with the activations.
        on_device = sizes[Place.DEVICE]
        on_device["other"] += max(self.peak_device_bytes() - sum(on_device.values()), 0)
        return {
            "rank": mesh.world.index,
            "tp_rank": mesh.tp.index,
            "pp_rank": mesh.pp.index,
            "dp_rank": mesh.batch.index,
            "cp_rank": mesh.cp.index,
            "ep_rank": mesh.ep.index,
            "device_kind": self.device.name,
            "capacity_bytes": self.device.capacity if self.device.capacity < 2**62 else None,
            "peak_device_bytes": self.peak_device_bytes(),
            "peak_host_bytes": self.peak_host_bytes,
            **{place.value: sizes[place] for place in Place},
            "host_to_device_bytes": self.device.moved[Place.DEVICE],
            "device_to_host_bytes": self.device.moved[Place.HOST],
            "last_step": self.last_step,
        }
