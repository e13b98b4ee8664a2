"""Memory, traffic and relative speed of one layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from colo_plugin.comm.dims import GRADIENT, ZERO, ParallelDims
from colo_plugin.config import Settings
from colo_plugin.ops.cross_entropy import BLOCK_ELEMENTS, SMALLEST_BLOCK, keeps_logits
from colo_plugin.pipeline.schedule import ORDERS, idle_share, most_held
from colo_plugin.plan import Plan
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import LayerShape, ModelShape
from colo_plugin.zero.chunking import ChunkSpec, fit_on_device
from colo_plugin.zero.footprint import Footprint, working_bytes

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


@dataclass(frozen=True)
class _Stage:
    """What the plan gives the busiest rank of one pipeline stage."""

    index: int
    dims: ParallelDims
    layers: list[LayerShape]
    chunks: list[tuple[ChunkSpec, int]]  # with their lengths

    @cached_property
    def zero_stage(self) -> int:
        return max(spec.common.zero_stage for spec, _ in self.chunks)

    @cached_property
    def whole(self) -> Footprint:
        return Footprint.total(spec.footprint(length) for spec, length in self.chunks)

    @cached_property
    def units(self) -> list[Footprint]:
        """The smallest first."""
        parts: defaultdict[str | None, list[Footprint]] = defaultdict(list)
        for spec, length in self.chunks:
            parts[spec.common.unit].append(spec.footprint(length))
        return sorted(Footprint.total(part) for unit, part in parts.items() if unit is not None or len(parts) == 1)


class Estimator:
    """For layouts that agree in their tp and pp degrees."""

    def __init__(self, shape: ModelShape, degrees: Settings, work: Workload, hardware: Hardware) -> None:
        self.shape = shape
        self.work = work
        self.hardware = hardware
        self.dp = ParallelDims.of(degrees, hardware.num_devices).dp
        self.num_microbatches = max(work.num_microbatches // self.dp, 1)
        self.itemsize = 2 if work.autocasts else shape.itemsize
        self._stages: dict[Hashable, list[_Stage]] = {}

    def _stages_of(self, settings: Settings) -> list[_Stage]:
        dims = ParallelDims.of(settings, self.hardware.num_devices)
        key = (dims, settings.zero, settings.offloads)
        if key not in self._stages:
            plan = self.shape.plan_for(settings, dims, self.work.lora_rank)
            self._stages[key] = [self._stage(plan, index) for index in range(dims.pp)]
        return self._stages[key]

    def _stage(self, plan: Plan, index: int) -> _Stage:
        partition, layers = plan.partition, self.shape.layers
        if plan.dims.pp > 1:
            layers = [layers[i] for v in partition.virtual_stages_of(index) for i in partition.layers_of(v)]
        tp_ends = {0, plan.dims.tp - 1}  # uneven splits give the most to one of these
        return _Stage(index, plan.dims, layers, [(spec, spec.length(tp_ends)) for spec in plan.chunks[index]])

    def estimate(self, settings: Settings) -> Estimate:
        ranks = [self._rank(settings, stage) for stage in self._stages_of(settings)]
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
        boundary = work.num_tokens * shape.structure.width * shape.itemsize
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
            kept *= most_held(order) / settings.virtual_stages_per_rank
        return kept, passing

    def _rank(self, settings: Settings, stage: _Stage) -> Estimate:
        zero_stage = stage.zero_stage
        other = int(sum(self._activations(settings, stage.index, stage.layers)))
        largest, typical = stage.units[-1], stage.units[len(stage.units) // 2]
        # A layer in use and one on its way; a gradient being filled and one being reduced.
        working = Footprint(largest.weights + typical.weights, largest.gradient + typical.gradient, 0)
        passing = Footprint(working.weights * (zero_stage == 3), working.gradient * (zero_stage >= 2), 0)
        held = Footprint.total([passing, *(spec.at_rest(length) for spec, length in stage.chunks)])
        on_host = Footprint(0, 0, 0)
        missed = (0, 0)
        if settings.offloads:
            room = self.hardware.device_bytes - other if settings.placement == "auto" else sum(working)
            held, on_host, missed = _offload(stage, held, working, room, is_auto=settings.placement == "auto")
        sent, seconds = self._time(settings, stage, on_host, missed)
        names = ("parameters", "gradients", "optimizer")
        device = dict(zip(names, held, strict=True)) | {"other": other}
        least = other + sum(working) if settings.offloads else sum(device.values())
        return Estimate(settings, device, dict(zip(names, on_host, strict=True)), least, int(sent), seconds)

    def _time(self, settings: Settings, of: _Stage, on_host: Footprint, missed: tuple[int, int]) -> tuple[float, float]:
        """Bytes sent and seconds in a step. `missed` are the weight and gradient bytes that each pass must move."""
        work, shape, rates, count = self.work, self.shape, self.hardware.rates, self.num_microbatches
        dims, layers, whole, zero_stage = of.dims, of.layers, of.whole, of.zero_stage
        num_shards = dims.size(*ZERO)
        num_replicas = dims.size(*GRADIENT) // num_shards
        tokens = work.num_tokens * count
        num_passes = 2 + (whole.gradient * 2 > whole.weights) + work.recomputes
        products = sum(layer.multiplications + layer.attention_width * work.length for layer in layers) * num_passes
        products += (of.index == dims.pp - 1) * shape.vocabulary * shape.structure.width * work.labelled_share * 3
        touched = sum(self._layer_bytes(layer, settings) for layer in layers) * count * _PASSES_OVER_ACTIVATIONS
        stepped = (whole.optimizer + 2 * whole.gradient) * 2 / num_shards
        host_share = on_host.optimizer * num_shards / max(whole.optimizer, 1)
        compute = 2 * tokens * products / rates.operations + touched / rates.memory
        update = stepped * ((1 - host_share) / rates.memory + host_share / rates.host_memory)

        boundary = tokens * shape.structure.width * self.itemsize
        num_reductions = sum(layer.num_reductions for layer in layers) * (2 + work.recomputes) * (settings.tp > 1)
        tp_bytes = (
            num_reductions
            * boundary
            * 2
            * (settings.tp - 1)
            / settings.tp
            * (1.25 if settings.sequence_parallel else 1)
        )
        pp_bytes = 2 * boundary * settings.virtual_stages_per_rank * (settings.pp > 1)
        num_rounds = count if zero_stage >= 2 else 1
        gathered = whole.weights * (2 * count if zero_stage == 3 else 1)
        shard_bytes = (gathered + whole.gradient * num_rounds) * (num_shards - 1) / num_shards
        # Replicas all-reduce a gradient's shard once a step, or whenever it leaves the device.
        replica_bytes = 2 * whole.gradient / num_shards * (num_replicas - 1) / num_replicas
        replica_bytes *= num_rounds if settings.offloads else 1
        host_bytes = on_host.weights + on_host.gradient + (2 * count - 1) * missed[0] + (count - 1) * missed[1]

        def link(*axes: str) -> float:
            return rates.near if dims.span(*axes) <= self.hardware.per_machine else rates.far

        background = shard_bytes / link(*ZERO) + replica_bytes / link(*GRADIENT) + host_bytes / rates.host
        hidden = min(background, compute) * rates.overlap
        num_collectives = num_reductions * count
        num_collectives += len(layers) * (dims.dp > 1) * {2: count, 3: 3 * count}.get(zero_stage, 1)
        waiting = tp_bytes / rates.near + pp_bytes / link("pp") + num_collectives * rates.latency
        return tp_bytes + pp_bytes + shard_bytes + replica_bytes, compute + update + background - hidden + waiting


def _offload(
    stage: _Stage, held: Footprint, working: Footprint, room: int, is_auto: bool
) -> tuple[Footprint, Footprint, tuple[int, int]]:
    """What then stays on the device, what lies on the host, and the weight and gradient bytes that each pass moves."""
    zero_stage, whole = stage.zero_stage, stage.whole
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
    return Footprint(weights, gradient, optimizer), on_host, (missed_weights, missed_gradient)
