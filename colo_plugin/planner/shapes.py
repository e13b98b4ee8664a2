"""Sizes of one rank's share of a model, from the same split, cut and chunks that training uses."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from colo_plugin.ops.anatomy import Anatomy, is_transposed
from colo_plugin.pipeline.cut import Cut, holders
from colo_plugin.planner.inputs import Workload
from colo_plugin.tensor.layout import span_length
from colo_plugin.tensor_parallel.plan import find_splits
from colo_plugin.zero.homes import Footprint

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
    num_reductions: int


class ModelShape:
    """The busiest rank's view at one tensor-parallel degree."""

    def __init__(self, anatomy: Anatomy, tp: int) -> None:
        self.anatomy, self.plan = anatomy, find_splits(anatomy, tp)
        self.layers = [self._layer(layer) for stack in anatomy.stacks.values() for layer in stack]

    def local(self, parameter: nn.Parameter, dim: int | None = None) -> int:
        shape = list(parameter.shape)
        if (split := self.plan.splits.get(parameter)) and split.spans:
            shape[split.dim] = max(map(span_length, split.spans))
        return math.prod(shape) if dim is None else shape[dim]

    def _side(self, linear: nn.Module, of_input: bool) -> int:
        return self.local(linear.weight, int(of_input != is_transposed(linear)))  # type: ignore[arg-type]

    def _layer(self, layer: nn.Module) -> LayerShape:
        width, members = self.anatomy.width, set(layer.modules())
        num_active = getattr(self.anatomy.config, "num_experts_per_tok", None) or 1
        split = whole = attention = num_reductions = 0
        in_attention: set[nn.Module] = set()
        for region in (region for region in self.plan.regions if region.module in members):
            inner, outputs = self._side(region.row.base, True), sum(self._side(c.base, False) for c in region.columns)
            num_reductions += 1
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
        return LayerShape(multiplications, attention, split, whole, num_reductions)

    @cached_property
    def vocabulary(self) -> int:
        return self._side(self.anatomy.heads[0], False) if self.anatomy.heads else 0

    @cached_property
    def itemsize(self) -> int:
        return max(self.anatomy.root.parameters(), key=lambda parameter: parameter.numel()).itemsize

    def chunks(self, cut: Cut, work: Workload) -> list[dict[str, Footprint]]:
        """Each pipeline rank's chunks, by the layer or module that they hold."""
        ranks = holders(self.anatomy, cut) if cut.num_ranks > 1 else {}
        counts: list[Counter[tuple[str, int, bool]]] = [Counter() for _ in range(cut.num_ranks)]
        for key, unit, parameter, numel in self._parameters:
            for rank in ranks.get(key, (0,)):
                counts[rank][unit, parameter.itemsize, parameter.requires_grad and not work.lora_rank] += numel
                if work.lora_rank and parameter.dim() == 2 and unit[-1:].isdigit():
                    counts[rank][unit, 4, True] += work.lora_rank * sum(parameter.shape)
        units: list[dict[str, Footprint]] = [{} for _ in counts]
        for its_units, its_counts in zip(units, counts, strict=True):
            for (unit, itemsize, is_trainable), numel in its_counts.items():
                its_units[unit] = add(
                    [Footprint.of(numel, itemsize, is_trainable), *filter(None, [its_units.get(unit)])]
                )
        return units

    @cached_property
    def _parameters(self) -> list[tuple[int, str, nn.Parameter, int]]:
        named = self.anatomy.root.named_parameters()
        return [(id(p), self.anatomy.unit_of(name), p, self.local(p)) for name, p in named]


def add(footprints: list[Footprint]) -> Footprint:
    return Footprint(*(sum(footprint[index] for footprint in footprints) for index in range(3)))
