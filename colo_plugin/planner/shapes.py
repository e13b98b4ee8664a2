"""Sizes of one rank's share of a model, from the plan that training uses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from colo_plugin.comm.dims import Axes, ParallelDims
from colo_plugin.config import Settings
from colo_plugin.params.four_bit import NESTED, SCALES
from colo_plugin.params.spec import DTypes
from colo_plugin.params.structure import ModelStructure, shapes_within
from colo_plugin.plan import Plan, build_plan
from colo_plugin.planner.inputs import Workload
from colo_plugin.planner.layers import LayerReader, LayerShape
from colo_plugin.tensor_parallel.plan import find_splits
from colo_plugin.zero.capacity import Sized
from colo_plugin.zero.footprint import Footprint


class ReductionGroup(NamedTuple):
    """The chunks of a stage that are sharded and reduced over the same ranks."""

    shard_axes: Axes
    replicate_axes: Axes
    zero_stage: int
    whole: Footprint
    trained_weights: int  # the bytes of `whole.weights` that an update changes


@dataclass(frozen=True)
class StageShape:
    """What the plan gives the busiest rank of one pipeline stage."""

    index: int
    dims: ParallelDims
    layers: list[LayerShape]
    chunks: list[Sized]
    autocasts: bool

    @property
    def is_last(self) -> bool:
        return self.index == self.dims.pp - 1

    @cached_property
    def layer_counts(self) -> Counter[LayerShape]:
        return Counter(self.layers)

    def total(self, figure: Callable[[LayerShape], float]) -> float:
        """Over its layers, of which most are alike."""
        return sum(figure(layer) * count for layer, count in self.layer_counts.items())

    @cached_property
    def zero_stage(self) -> int:
        return max(spec.common.zero_stage for spec, _ in self.chunks)

    @cached_property
    def whole(self) -> Footprint:
        return Footprint.total(spec.footprint(length) for spec, length in self.chunks)

    @cached_property
    def groups(self) -> list[ReductionGroup]:
        """One, or under ep another for the experts."""
        found: defaultdict[tuple[Axes, Axes], list[Sized]] = defaultdict(list)
        for spec, length in self.chunks:
            found[spec.common.shard_axes, spec.common.replicate_axes].append((spec, length))
        return [
            ReductionGroup(
                *axes,
                zero_stage=max(spec.common.zero_stage for spec, _ in chunks),
                whole=Footprint.total(spec.footprint(length) for spec, length in chunks),
                trained_weights=sum(spec.footprint(n).weights for spec, n in chunks if spec.common.is_trainable),
            )
            for axes, chunks in found.items()
        ]

    @cached_property
    def at_rest(self) -> Footprint:
        return Footprint.total(spec.at_rest(length) for spec, length in self.chunks)

    @cached_property
    def cast_bytes(self) -> int:
        """Of autocast's copies of the float32 weights that are always whole."""
        whole = ((spec.common, length) for spec, length in self.chunks if not spec.common.is_paged)
        return 2 * self.autocasts * sum(length for common, length in whole if common.dtypes.stored == torch.float32)

    @cached_property
    def units(self) -> list[Footprint]:
        """The smallest first."""
        return _by_unit(self.chunks)

    @cached_property
    def working(self) -> Footprint:
        return _two_units(self.units)

    @cached_property
    def passing(self) -> Footprint:
        """The part of `working` that is not at rest anyway, as experts are that ZeRO has no ranks to shard over."""

        def from_stage(zero_stage: int) -> Footprint:
            return _two_units(_by_unit([chunk for chunk in self.chunks if chunk[0].common.zero_stage >= zero_stage]))

        return Footprint(from_stage(3).weights, from_stage(2).gradient, 0)


def _by_unit(chunks: Sequence[Sized]) -> list[Footprint]:
    parts: defaultdict[str | None, list[Footprint]] = defaultdict(list)
    for spec, length in chunks:
        parts[spec.common.unit].append(spec.footprint(length))
    return sorted(Footprint.total(part) for unit, part in parts.items() if unit is not None or len(parts) == 1)


def _two_units(units: Sequence[Footprint]) -> Footprint:
    """A layer in use and one on its way; a gradient being filled and one being reduced."""
    return Footprint.total([units[-1], units[len(units) // 2]] if units else [])._replace(optimizer=0)


class ModelShape:
    """The busiest rank's view at one tensor-parallel degree."""

    def __init__(self, structure: ModelStructure, tp: int) -> None:
        self.structure = structure
        self.plan = find_splits(structure, tp)
        reader = self.reader = LayerReader(structure, self.plan)
        self.layers = [reader.read(layer) for stack in structure.stacks.values() for layer in stack]
        self.vocabulary = reader.num_outputs(structure.heads[0]) if structure.heads else 0

    @cached_property
    def fewest_heads(self) -> int:
        """0 if a layer has no attention that is known, as a recurrent one."""
        return min((layer.num_heads for layer in self.layers), default=0)

    @cached_property
    def itemsize(self) -> int:
        shapes, four_bit = shapes_within(self.structure.root), self.structure.four_bit
        largest = max(shapes, key=lambda parameter: shapes[parameter].numel())
        return four_bit[largest].dtype.itemsize if largest in four_bit else largest.itemsize

    @cached_property
    def most_dequantized(self) -> int:
        """The elements of the largest 4-bit weight, on the busiest rank."""
        return max((self.reader.num_elements(weight) for weight in self.structure.four_bit), default=0)

    @cached_property
    def trains_layers(self) -> bool:
        """False if most of their weights are frozen, as under LoRA."""
        weights = [weight for stack in self.structure.stacks.values() for weight in stack.parameters()]
        return 2 * sum(weight.numel() for weight in weights if weight.requires_grad) >= sum(map(torch.numel, weights))

    def stages(self, settings: Settings, dims: ParallelDims, work: Workload) -> list[list[StageShape]]:
        """Grouped by what they hold, in which most of a long pipeline's stages are alike."""
        splits = self.plan if dims.tp > 1 else None
        autocast_dtype = torch.bfloat16 if work.autocasts else None  # float16 is as large
        plan = build_plan(self.structure, settings, dims, tensor_parallel=splits, autocast_dtype=autocast_dtype)
        plan = _with_adapters(plan, work.lora_rank) if work.lora_rank else plan
        kinds: defaultdict[Hashable, list[StageShape]] = defaultdict(list)
        for index in range(dims.pp):
            stage = self._stage(plan, index, work.autocasts)
            sizes = tuple((spec.common.dtypes, spec.common.is_trainable, length) for spec, length in stage.chunks)
            kinds[tuple(stage.layers), sizes, stage.is_last].append(stage)
        return list(kinds.values())

    def _stage(self, plan: Plan, index: int, autocasts: bool) -> StageShape:
        partition, layers = plan.partition, self.layers
        if plan.dims.pp > 1:
            layers = [layers[i] for v in partition.virtual_stages_of(index) for i in partition.layers_of(v)]
            if index == 0:  # a vision tower runs before the first layer
                layers += self.layers[len(self.structure.layers) :]
        tp_ends = {0, plan.dims.tp - 1}  # uneven splits give the most to one of these
        chunks = [(spec, spec.length(tp_ends)) for spec in plan.chunks[index]]
        return StageShape(index, plan.dims, layers, chunks, autocasts)


def _with_adapters(plan: Plan, rank: int) -> Plan:
    """The plan as it would be with the model frozen, and low-rank adapters on the matrices of its layers."""
    specs = {name: replace(spec, is_trainable=False) for name, spec in plan.specs.items()}
    for name, spec in plan.specs.items():
        if len(spec.shape) == 2 and spec.unit and spec.unit[-1].isdigit() and not name.endswith((SCALES, NESTED)):
            shape = torch.Size([rank, sum(spec.matrix_shape)])
            adapter = replace(spec, name=f"{name}.lora", shape=shape, split=None, dtypes=DTypes.of(torch.float32))
            specs[adapter.name] = replace(adapter, is_trainable=True, dequantized=None)
    return replace(plan, specs=specs)
