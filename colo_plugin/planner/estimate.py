"""Memory, traffic and relative speed of one layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from colo_plugin.config import Settings
from colo_plugin.ops.cross_entropy import BLOCK_ELEMENTS, SMALLEST_BLOCK, keeps_logits
from colo_plugin.pipeline.cut import Cut, cut_layers
from colo_plugin.pipeline.schedule import ORDERS, idle_share, most_held
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import LayerShape, ModelShape, add
from colo_plugin.zero.homes import Footprint, fit_on_device, working_bytes

_PASSES_OVER_ACTIVATIONS = 6  # reads and writes of each kept element, forward and backward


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


@lru_cache(maxsize=1024)
def _idle_share(schedule: str, pp: int, num_microbatches: int) -> float:
    sample = min(num_microbatches, 2 * pp)  # past this, more microbatches add work and no waiting
    share = idle_share(schedule, pp, sample)
    waiting = sample * share / (1 - share)
    return waiting / (waiting + num_microbatches)


class Estimator:
    def __init__(self, shape: ModelShape, pipeline: Settings, work: Workload, hardware: Hardware) -> None:
        """`pipeline` fixes the degrees and the cut. `estimate` then takes any ZeRO stage and placement."""
        self.shape, self.work, self.hardware = shape, work, hardware
        self.cut = cut_layers(shape.anatomy, pipeline) if pipeline.pp > 1 else Cut((0, len(shape.layers)), 1)
        self.chunks = shape.chunks(self.cut, work)
        self.dp = hardware.num_devices // (pipeline.tp * pipeline.pp)
        self.num_microbatches = max(work.num_microbatches // self.dp, 1)
        self.itemsize = 2 if work.autocasts else shape.itemsize

    def estimate(self, settings: Settings) -> Estimate:
        ranks = [self._rank(settings, rank) for rank in range(settings.pp)]
        schedule = settings.pick_schedule(self.work.recomputes)
        idle = _idle_share(schedule, settings.pp, self.num_microbatches) if settings.pp > 1 else 0.0
        return replace(
            max(ranks, key=lambda rank: rank.device_bytes),
            host=max(ranks, key=lambda rank: rank.host_bytes).host,
            least_device_bytes=max(rank.least_device_bytes for rank in ranks),
            sent_bytes=max(rank.sent_bytes for rank in ranks),
            seconds=max(rank.seconds for rank in ranks) / (1 - idle),
            idle_share=idle,
        )

    def _layer_bytes(self, layer: LayerShape, settings: Settings) -> float:
        sharing = settings.tp if settings.sequence_parallel else 1
        # Norms keep float32 copies whatever the dtype.
        whole = layer.whole_activations * (self.itemsize + 8) / 3 / sharing
        return self.work.num_tokens * (layer.split_activations * self.itemsize + whole)

    def _activations(self, settings: Settings, rank: int, layers: list[LayerShape]) -> tuple[float, float]:
        """What is kept for backward, and the most that one backward pass adds for a moment."""
        work, shape, schedule = self.work, self.shape, settings.pick_schedule(self.work.recomputes)
        boundary = work.num_tokens * shape.anatomy.width * shape.itemsize
        sizes = [self._layer_bytes(layer, settings) for layer in layers] or [0.0]
        kept = (
            len(layers) * boundary / (settings.tp if settings.sequence_parallel else 1)
            if work.recomputes
            else sum(sizes)
        )
        passing = max(sizes) * (1.3 if work.recomputes else 0.3)
        if rank == settings.pp - 1:
            rows = max(int(work.num_tokens * work.labelled_share), 1)
            logits = rows * shape.vocabulary
            block = min(max(BLOCK_ELEMENTS, rows * SMALLEST_BLOCK), logits)
            held = logits if keeps_logits(logits, settings.offloads) else block
            passing = max(passing, 4 * (2 * block + held) + 2 * boundary)
            kept += 4 * boundary
        if settings.pp > 1:
            order = ORDERS[schedule](
                rank,
                settings.pp,
                self.num_microbatches if schedule == "gpipe" else min(self.num_microbatches, 3 * settings.pp),
            )
            kept *= most_held(order) / settings.parts_per_rank
        return kept, passing

    def _rank(self, settings: Settings, rank: int) -> Estimate:
        dp, capacity = self.dp, self.hardware.device_bytes
        stage = settings.stage if dp > 1 else 0
        layers = [self.shape.layers[index] for part in self.cut.parts_of(rank) for index in self.cut.layers_of(part)]
        chunks = list(self.chunks[rank].values())
        resting = add([chunk.at_rest(stage, dp) for chunk in chunks])
        kept, passing = self._activations(settings, rank, layers)
        other = int(kept + passing)
        largest, typical = max(chunks), sorted(chunks)[len(chunks) // 2]
        # A layer in use and one on its way; a gradient being filled and one being reduced.
        working = Footprint(largest.weights + typical.weights, largest.gradient + typical.gradient, 0)
        on_host, missed = Footprint(0, 0, 0), (0, 0)
        held = add([resting, Footprint(working.weights * (stage == 3), working.gradient * (stage >= 2), 0)])
        if settings.offloads:
            room = capacity - other if settings.placement == "auto" else sum(working)
            homes = fit_on_device(chunks, stage, dp, room) if settings.placement == "auto" else [False] * len(chunks)
            away = [chunk for chunk, is_home in zip(chunks, homes, strict=True) if not is_home]
            on_host = add(
                [
                    chunk.at_rest(stage, dp)._replace(gradient=chunk.at_rest(2 * bool(stage), dp).gradient)
                    for chunk in away
                ]
            )
            whole = add(chunks)
            weights = (
                min(whole.weights, max(room - working.gradient, working.weights))
                if stage < 3
                else held.weights - on_host.weights
            )
            optimizer = resting.optimizer - on_host.optimizer
            gradient = min(
                held.gradient - on_host.gradient * (stage >= 2), max(room - weights - optimizer, working.gradient)
            )
            held = Footprint(weights, gradient, optimizer)
            is_short = room < working_bytes(chunks, stage)
            missed = (
                on_host.weights if stage == 3 or settings.placement == "cpu" else whole.weights - weights,
                on_host.gradient
                if stage >= 2 or settings.placement == "cpu"
                else is_short * (whole.gradient - gradient),
            )
        sent, seconds = self._time(settings, rank, layers, add(chunks), on_host, missed)
        names = ("parameters", "gradients", "optimizer")
        device = dict(zip(names, held, strict=True)) | {"other": other}
        least = other + sum(working) if settings.offloads else sum(device.values())
        return Estimate(settings, device, dict(zip(names, on_host, strict=True)), least, int(sent), seconds)

    def _time(
        self,
        settings: Settings,
        rank: int,
        layers: list[LayerShape],
        whole: Footprint,
        on_host: Footprint,
        missed: tuple[int, int],
    ) -> tuple[float, float]:
        """Bytes sent and seconds in a step. `missed` are the weight and gradient bytes that each pass must move."""
        work, shape, rates, dp, count = self.work, self.shape, self.hardware.rates, self.dp, self.num_microbatches
        stage, tokens = settings.stage if dp > 1 else 0, work.num_tokens * count
        num_passes = 2 + (whole.gradient * 2 > whole.weights) + work.recomputes
        products = sum(layer.multiplications + layer.attention_width * work.length for layer in layers) * num_passes
        products += (rank == settings.pp - 1) * shape.vocabulary * shape.anatomy.width * work.labelled_share * 3
        touched = sum(self._layer_bytes(layer, settings) for layer in layers) * count * _PASSES_OVER_ACTIVATIONS
        stepped = (whole.optimizer + 2 * whole.gradient) * 2 / (dp if stage else 1)
        host_share = on_host.optimizer * (dp if stage else 1) / max(whole.optimizer, 1)
        compute = 2 * tokens * products / rates.operations + touched / rates.memory
        update = stepped * ((1 - host_share) / rates.memory + host_share / rates.host_memory)

        boundary = tokens * shape.anatomy.width * self.itemsize
        num_reductions = sum(layer.num_reductions for layer in layers) * (2 + work.recomputes) * (settings.tp > 1)
        tp_bytes = (
            num_reductions
            * boundary
            * 2
            * (settings.tp - 1)
            / settings.tp
            * (1.25 if settings.sequence_parallel else 1)
        )
        pp_bytes = 2 * boundary * settings.parts_per_rank * (settings.pp > 1)
        gathers = {0: whole.gradient, 3: 2 * count * whole.weights}.get(stage, whole.weights)
        dp_bytes = (gathers + whole.gradient * (count if stage >= 2 else 1)) * (dp - 1) / dp
        host_bytes = on_host.weights + on_host.gradient + (2 * count - 1) * missed[0] + (count - 1) * missed[1]

        def link(span: int) -> float:
            return rates.near if span <= self.hardware.per_machine else rates.far

        background = dp_bytes / link(settings.tp * dp) + host_bytes / rates.host
        hidden = min(background, compute) * rates.overlap
        num_collectives = num_reductions * count + len(layers) * (dp > 1) * {2: count, 3: 3 * count}.get(stage, 1)
        waiting = tp_bytes / rates.near + pp_bytes / link(self.hardware.num_devices) + num_collectives * rates.latency
        return tp_bytes + pp_bytes + dp_bytes, compute + update + background - hidden + waiting
