"""Seconds and bytes sent in a step, for the busiest rank of one pipeline stage."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.pipeline.schedule import Costs, idle_share
from colo_plugin.planner.activations import Activations
from colo_plugin.planner.inputs import Hardware
from colo_plugin.planner.layers import LayerShape
from colo_plugin.planner.rates import ATTENTION_SHARE
from colo_plugin.planner.residence import Residence
from colo_plugin.planner.shapes import StageShape

_ATTENTION_BACKWARD = 2.5  # times its forward pass
_HIDDEN_SHARE = 0.9  # on a GPU, of the traffic that could hide behind computation


class _Elementwise(NamedTuple):
    """The work beside products and attention. A backward pass has twice a forward pass's."""

    num_passes: float  # a layer's reads and writes of each byte that it keeps
    num_kernels: int  # all of a layer's launches; a compiled one costs the host as much as five
    loss_bytes: int  # read and written for each logit, forward and backward together


_UNFUSED = _Elementwise(num_passes=4, num_kernels=45, loss_bytes=40)
_FUSED = _Elementwise(num_passes=1, num_kernels=35, loss_bytes=6)


class StageTime(NamedTuple):
    microbatch: float  # seconds for one, forward and backward
    update: float  # seconds for what comes once a step
    sent_bytes: float


class _Traffic(NamedTuple):
    """One kind of collective, over all of a stage's layers."""

    nbytes: float
    seconds: float

    @classmethod
    def of(cls, nbytes: float, rate: float, latency: float) -> _Traffic:
        return cls(nbytes, nbytes / rate + latency if nbytes else 0.0)


class _ZeroTraffic(NamedTuple):
    each: list[_Traffic]  # beside every microbatch
    last: list[_Traffic]  # beside the step's last backward pass
    after: list[_Traffic]  # after the update


@lru_cache(maxsize=1024)
def _idle_microbatches(schedule: str, num_stages: int, num_microbatches: int, costs: Costs) -> float:
    share = idle_share(schedule, num_stages, num_microbatches, costs)
    return num_microbatches * share / (1 - share)


class Timing:
    """For one layout. Backward passes cost less if the layers are frozen."""

    def __init__(self, activations: Activations, settings: Settings, hardware: Hardware) -> None:
        self.activations = activations
        self.shape = activations.shape
        self.work = activations.work
        self.settings = settings
        self.hardware = hardware
        self.rates = hardware.rates
        self.dims = ParallelDims.of(settings, hardware.num_devices)
        self.num_microbatches = activations.num_microbatches
        self.operations = self.rates.of_products(activations.itemsize)
        self.trains_layers = activations.trains_layers
        self.elementwise = _FUSED if activations.fuses else _UNFUSED
        self.boundary_bytes = activations.num_hidden * activations.itemsize

    def _tp_bytes(self, layer: LayerShape) -> float:
        """In one microbatch. With sequence parallelism, backward gathers each block's input once more."""
        num_passes = 2 + self.work.recomputes + 0.5 * bool(self.settings.sequence_parallel)
        return layer.num_reductions * num_passes * 2 * self.boundary_bytes * (1 - 1 / self.dims.tp)

    def _all_to_all(self, axis: str, width: float, count: int) -> _Traffic:
        """`count` of them in each pass, which carry `width` elements of each token between them.

        They go straight to each peer, so what leaves the machine has one network card.
        """
        size = self.dims.size(axis)
        if size == 1 or not width:
            return _Traffic(0, 0)
        num_passes = 2 + self.work.recomputes
        to_each = num_passes * self.activations.num_tokens * width * self.activations.itemsize / size
        num_near = min(max(self.hardware.per_machine // self.dims.stride(axis), 1), size)
        seconds = to_each * max((num_near - 1) / self.rates.near, (size - num_near) / self.rates.far)
        return _Traffic(to_each * (size - 1), seconds + num_passes * count * self.rates.latency)

    def _exchanges(self, layer: LayerShape) -> list[_Traffic]:
        """In one microbatch: of heads for tokens under cp, and of rows to their experts and back under ep."""
        queries, keys_and_values = layer.exchanged_widths(self.dims.cp)
        routed = layer.routed_width * layer.expert_load(self.dims.ep)
        return [self._all_to_all("cp", 2 * queries + keys_and_values, 4), self._all_to_all("ep", 2 * routed, 3)]

    def _layer_bytes(self, layer: LayerShape) -> float:
        return self._tp_bytes(layer) + sum(traffic.nbytes for traffic in self._exchanges(layer))

    def _layer_seconds(self, layer: LayerShape) -> float:
        work, rates = self.work, self.rates
        num_forwards = 1 + work.recomputes
        multiplications = layer.multiplications + layer.expert_multiplications * (layer.expert_load(self.dims.ep) - 1)
        products = 2 * multiplications * (num_forwards + 1 + self.trains_layers)
        if not work.recomputes and self.activations.tile_length(layer) < self.activations.num_tokens:
            products += 2 * layer.split_activations * self.shape.structure.width  # a tile is recomputed in any case
        queries, _ = layer.exchanged_widths(self.dims.cp)
        attention = 2 * queries * work.length * (num_forwards + _ATTENTION_BACKWARD) / ATTENTION_SHARE
        in_experts = self.activations.of_experts(layer)  # no fused kernel covers them
        touched = (self.activations.of_layer(layer) - in_experts) * self.elementwise.num_passes
        touched = (touched + in_experts * _UNFUSED.num_passes) * (num_forwards + 2)
        seconds = self.activations.num_tokens * (products + attention) / self.operations + touched / rates.memory
        seconds += sum(traffic.seconds for traffic in self._exchanges(layer))
        if self.dims.tp > 1:
            seconds += self._tp_bytes(layer) / rates.near + layer.num_reductions * (num_forwards + 1) * rates.latency
        return max(seconds, self.elementwise.num_kernels * (num_forwards + 2) * rates.launch)

    def _head_seconds(self) -> float:
        num_logits = self.activations.num_logits
        num_repeated = num_logits - self.activations.num_kept_logits
        products = 2 * self.shape.structure.width * (num_logits * (2 + self.trains_layers) + num_repeated)
        return products / self.operations + num_logits * self.elementwise.loss_bytes / self.rates.memory

    def head_cost(self) -> float | None:
        """The time that a weight of the head takes, beside one of a layer."""
        layers, num_weights = self.shape.layers, self.shape.vocabulary * self.shape.structure.width
        if not layers or not num_weights:
            return None
        of_layers = sum(map(self._layer_seconds, layers)) / sum(layer.multiplications for layer in layers)
        return self._head_seconds() / num_weights / of_layers

    def _ring_rate(self, *axes: str) -> float:
        """A ring leaves a machine through the network card of each of its ranks there."""
        per_machine = self.hardware.per_machine
        if self.dims.span(*axes) <= per_machine:
            return self.rates.near
        stride = min(self.dims.stride(axis) for axis in axes if self.dims.size(axis) > 1)
        return min(self.rates.near, self.rates.far * max(per_machine // stride, 1))

    def _together(self, *seconds: float) -> float:
        """Of work that different parts of the machine do."""
        return sum(seconds) - self.rates.is_gpu * _HIDDEN_SHARE * (sum(seconds) - max(seconds))

    @property
    def _transfer_seconds(self) -> float:
        """Of one activation or gradient between two stages."""
        is_near = self.dims.span("pp") <= self.hardware.per_machine
        return self.boundary_bytes / (self.rates.near if is_near else self.rates.far)

    def _compute_seconds(self, stage: StageShape) -> float:
        """For one microbatch, with the transfers that it waits for."""
        seconds = stage.total(self._layer_seconds) + stage.is_last * self._head_seconds()
        is_hidden = self.rates.is_gpu and self.activations.schedule == "zero-bubble"  # beside a weight gradient
        if self.dims.pp == 1 or is_hidden:
            return seconds
        return seconds + self.settings.virtual_stages_per_rank * self._transfer_seconds

    def _zero_traffic(self, stage: StageShape) -> _ZeroTraffic:
        traffic = _ZeroTraffic([], [], [])
        latency = len(stage.layers) * self.rates.latency
        for shard_axes, replicate_axes, zero_stage, whole, trained_weights in stage.groups:
            num_shards = self.dims.size(*shard_axes)
            shard_rate = self._ring_rate(*shard_axes)
            # ZeRO-3 gathers every weight to use it. The lower stages gather only those that an update changed.
            gathered = whole.weights if zero_stage == 3 else trained_weights
            gather = _Traffic.of(gathered * (1 - 1 / num_shards), shard_rate, latency)
            reduce = _Traffic.of(whole.gradient * (1 - 1 / num_shards), shard_rate, latency)
            replica_bytes = 2 * whole.gradient / num_shards * (1 - 1 / self.dims.size(*replicate_axes))
            replicate = _Traffic.of(replica_bytes, self._ring_rate(*shard_axes, *replicate_axes), latency)
            always_reduces = zero_stage >= 2 or self.settings.placement == "cpu"
            # Replicas all-reduce a gradient's shard once a step, or whenever it leaves the device.
            always_replicates = always_reduces and (self.settings.offloads or num_shards == 1)
            (traffic.each if always_reduces else traffic.last).append(reduce)
            (traffic.each if always_replicates else traffic.last).append(replicate)
            if zero_stage == 3:
                traffic.each.extend([gather, gather])
            else:
                traffic.after.append(gather)
        return traffic

    def of_stage(self, stage: StageShape, residence: Residence, offloaded_share: float) -> StageTime:
        """`offloaded_share` of the layers' inputs go to the host and back."""
        rates = self.rates
        compute = self._compute_seconds(stage)
        each, last, after = self._zero_traffic(stage)
        offloaded = offloaded_share * len(stage.layers) * self.activations.input_bytes
        host_memory = rates.host_memory / self.hardware.per_machine
        microbatch = self._together(
            compute,
            sum(traffic.seconds for traffic in each),
            (2 * residence.missed_weights + offloaded) / rates.host,
            (residence.missed_gradient + offloaded) / rates.host,
            3 * residence.missed_gradient / host_memory,  # the host adds it to the sum so far
        )
        backward = compute * 2 / 3
        update = self._together(backward, sum(traffic.seconds for traffic in last)) - backward
        update += self._update_seconds(stage, residence) + sum(traffic.seconds for traffic in after)
        sent = stage.total(self._layer_bytes) + sum(traffic.nbytes for traffic in each)
        sent += 2 * self.boundary_bytes * self.settings.virtual_stages_per_rank * (self.dims.pp > 1)
        sent = self.num_microbatches * sent + sum(traffic.nbytes for traffic in last + after)
        return StageTime(microbatch, update, sent)

    def _update_seconds(self, stage: StageShape, residence: Residence) -> float:
        rates, on_host = self.rates, residence.stepped_on_host
        host_share = on_host.optimizer / max(stage.at_rest.optimizer, 1)
        stepped = sum(
            2 * (group.whole.optimizer + 2 * group.whole.gradient) / self.dims.size(*group.shard_axes)
            for group in stage.groups
        )
        on_cores = stepped * host_share * self.hardware.per_machine / rates.host_memory
        return stepped * (1 - host_share) / rates.memory + self._together(on_cores, on_host.weights / rates.host)

    def of_step(self, stages: list[StageTime]) -> tuple[float, float]:
        """Its seconds, and the share of them in which the slowest stage waits for the pipeline to fill and drain."""
        count = self.num_microbatches
        busy = max(count * stage.microbatch + stage.update for stage in stages)
        if len(stages) == 1:
            return busy, 0.0
        costs = Costs(1, 1 + self.work.recomputes, int(self.trains_layers))
        sample = min(count, 2 * len(stages))  # past this, more microbatches add work and no waiting
        idle = _idle_microbatches(self.activations.schedule, len(stages), sample, costs)
        idle *= sum(stage.microbatch for stage in stages) / len(stages)
        idle += 2 * (len(stages) - 1) * self._transfer_seconds  # the first way down and the last way back
        return busy + idle, idle / (busy + idle)
