"""Sizes of one rank's share of a model, from the plan that training uses."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.params.spec import DTypes
from colo_plugin.params.structure import ModelStructure, is_transposed
from colo_plugin.plan import Plan, build_plan
from colo_plugin.tensor.layout import span_length
from colo_plugin.tensor_parallel.plan import find_splits
from colo_plugin.zero.chunking import ChunkSpec
from colo_plugin.zero.footprint import Footprint

# How many tensors of its own width each kind of module keeps for backward, its output included.
_RMS_NORM, _LAYER_NORM, _GATED_MLP, _PLAIN_MLP, _UNKNOWN = 3, 2, 4, 2, 2
_UNFUSED_GELU = 3


@dataclass(frozen=True)
class LayerShape:
    """For one token."""

    multiplications: float
    attention_width: int
    split_activations: float  # elements inside the split blocks
    whole_activations: float  # elements between them
    linear_sides: float  # elements of the products' inputs and outputs, which a postponed weight gradient holds
    num_reductions: int


@dataclass(frozen=True)
class StageShape:
    """What the plan gives the busiest rank of one pipeline stage."""

    index: int
    dims: ParallelDims
    layers: list[LayerShape]
    chunks: list[tuple[ChunkSpec, int]]  # with their lengths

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
    def at_rest(self) -> Footprint:
        return Footprint.total(spec.at_rest(length) for spec, length in self.chunks)

    @cached_property
    def units(self) -> list[Footprint]:
        """The smallest first."""
        parts: defaultdict[str | None, list[Footprint]] = defaultdict(list)
        for spec, length in self.chunks:
            parts[spec.common.unit].append(spec.footprint(length))
        return sorted(Footprint.total(part) for unit, part in parts.items() if unit is not None or len(parts) == 1)


class ModelShape:
    """The busiest rank's view at one tensor-parallel degree."""

    def __init__(self, structure: ModelStructure, tp: int) -> None:
        self.structure = structure
        self.plan = find_splits(structure, tp)
        self.layers = [self._layer(layer) for stack in structure.stacks.values() for layer in stack]

    def local(self, parameter: nn.Parameter, dim: int | None = None) -> int:
        shape = list(parameter.shape)
        if (split := self.plan.splits.get(parameter)) and split.spans:
            shape[split.dim] = max(map(span_length, split.spans))
        return math.prod(shape) if dim is None else shape[dim]

    def _side(self, linear: nn.Module, of_input: bool) -> int:
        return self.local(linear.weight, int(of_input != is_transposed(linear)))  # type: ignore[arg-type]

    def _layer(self, layer: nn.Module) -> LayerShape:
        width, members = self.structure.width, set(layer.modules())
        num_active = getattr(self.structure.config, "num_experts_per_tok", None) or 1
        split = whole = sides = attention = num_reductions = 0
        in_attention: set[nn.Module] = set()
        for region in (region for region in self.plan.regions if region.module in members):
            inner, outputs = self._side(region.row.base, True), sum(self._side(c.base, False) for c in region.columns)
            num_reductions += 1
            sides += outputs + inner + 2 * width
            if region.heads:
                in_attention.update(region.module.children())
                has_norms = any("Norm" in type(child).__name__ for child in region.module.children())
                split += outputs + inner + has_norms * (outputs + inner)
                attention += inner
            else:
                is_unfused = any(type(child).__name__ == "NewGELUActivation" for child in region.module.children())
                split += inner * ((_GATED_MLP if outputs > inner else _PLAIN_MLP) + is_unfused * _UNFUSED_GELU)
        for experts in (module for module in self.plan.experts if module in members):
            inner = self.local(experts.down_proj) // (len(experts.down_proj) * width)  # type: ignore[arg-type]
            split, whole = split + num_active * _GATED_MLP * inner, whole + num_active * 2 * width
            num_reductions += 1
        for projection in (projection for projection in self.plan.loose if projection.module in members):
            whole, num_reductions = whole + _UNKNOWN * projection.features(False), num_reductions + 1
        for norm in (module for module in members - in_attention if "Norm" in type(module).__name__):
            whole += width * (_LAYER_NORM if isinstance(norm, nn.LayerNorm) else _RMS_NORM)
        multiplications = sum(self.local(p) * (num_active / len(p) if p.dim() == 3 else 1) for p in layer.parameters())
        return LayerShape(multiplications, attention, split, whole, sides, num_reductions)

    @cached_property
    def vocabulary(self) -> int:
        return self._side(self.structure.heads[0], False) if self.structure.heads else 0

    @cached_property
    def itemsize(self) -> int:
        return max(self.structure.root.parameters(), key=lambda parameter: parameter.numel()).itemsize

    @cached_property
    def trains_layers(self) -> bool:
        """False if most of their weights are frozen, as under LoRA."""
        weights = [weight for stack in self.structure.stacks.values() for weight in stack.parameters()]
        return 2 * sum(weight.numel() for weight in weights if weight.requires_grad) >= sum(map(torch.numel, weights))

    def stages(self, settings: Settings, dims: ParallelDims, lora_rank: int) -> list[StageShape]:
        plan = build_plan(self.structure, settings, dims, tensor_parallel=self.plan if dims.tp > 1 else None)
        plan = _with_adapters(plan, lora_rank) if lora_rank else plan
        return [self._stage(plan, index) for index in range(dims.pp)]

    def _stage(self, plan: Plan, index: int) -> StageShape:
        partition, layers = plan.partition, self.layers
        if plan.dims.pp > 1:
            layers = [layers[i] for v in partition.virtual_stages_of(index) for i in partition.layers_of(v)]
        tp_ends = {0, plan.dims.tp - 1}  # uneven splits give the most to one of these
        return StageShape(index, plan.dims, layers, [(spec, spec.length(tp_ends)) for spec in plan.chunks[index]])


def _with_adapters(plan: Plan, rank: int) -> Plan:
    """The plan as it would be with the model frozen, and low-rank adapters on the matrices of its layers."""
    specs = {name: replace(spec, is_trainable=False) for name, spec in plan.specs.items()}
    for name, spec in plan.specs.items():
        if len(spec.shape) == 2 and spec.unit and spec.unit[-1].isdigit():
            shape = torch.Size([rank, sum(spec.shape)])
            adapter = replace(spec, name=f"{name}.lora", shape=shape, split=None, dtypes=DTypes.of(torch.float32))
            specs[adapter.name] = replace(adapter, is_trainable=True)
    return replace(plan, specs=specs)
