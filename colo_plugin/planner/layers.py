"""What one layer multiplies and keeps for a token, read from its modules' shapes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from torch import nn

from colo_plugin.context_parallel.heads import deal_heads
from colo_plugin.params.structure import ModelStructure, is_transposed, shapes_within
from colo_plugin.tensor.layout import span_length
from colo_plugin.tensor_parallel.plan import RegionPlan, TensorPlan

# How many tensors of its own width each kind of module keeps for backward.
_UNKNOWN = 2
_HANDWRITTEN_GELU = 3


@dataclass(frozen=True)
class LayerShape:
    """Elements for one token on the busiest rank, each summed over the layer's modules."""

    multiplications: float = 0
    num_reductions: int = 0
    attention_width: int = 0
    kv_width: int = 0  # of the keys and values together
    num_heads: int = 0
    num_kv_heads: int = 0
    split_activations: int = 0  # kept inside the MLPs in any case
    whole_activations: int = 0  # kept between them, by other modules than norms
    mlp_width: int = 0  # what the MLP's last product reads
    gate_width: int = 0  # an activation's result, which a fused kernel does not keep
    rms_norm_width: int = 0
    layer_norm_width: int = 0
    head_norm_width: int = 0  # of the queries and keys
    linear_inputs: int = 0  # counted for each product, since each adapter keeps a copy
    linear_sides: int = 0  # the inputs and the outputs' gradients, which a postponed weight gradient holds
    num_experts: int = 0
    routed_width: int = 0  # of the rows that go to the experts
    expert_multiplications: int = 0  # the experts' part of `multiplications`
    expert_width: int = 0  # inside the experts that a token goes to

    def exchanged_widths(self, cp: int) -> tuple[float, float]:
        """`attention_width` and `kv_width` as the busiest cp rank attends with them, for each of its own tokens."""
        if cp == 1 or not self.num_heads:
            return self.attention_width, self.kv_width
        of_queries, of_kv = _largest_shares(self.num_heads, self.num_kv_heads, cp)
        return self.attention_width * of_queries * cp, self.kv_width * of_kv * cp

    def expert_load(self, ep: int) -> float:
        """The rows that the rank with the most experts gets for each that it sends, if the router is even."""
        return math.ceil(self.num_experts / ep) * ep / self.num_experts if self.num_experts else 1


@lru_cache(maxsize=1024)
def _largest_shares(num_heads: int, num_kv_heads: int, cp: int) -> tuple[float, float]:
    dealt = deal_heads(num_heads, num_kv_heads, cp)
    most_queries = max(len(heads.queries) for heads in dealt)
    return most_queries / num_heads, max(len(heads.kv) for heads in dealt) / num_kv_heads


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


class LayerReader:
    def __init__(self, structure: ModelStructure, plan: TensorPlan) -> None:
        self.plan = plan
        self.shapes = shapes_within(structure.root)
        self.width = structure.width
        self.num_active = getattr(structure.config, "num_experts_per_tok", None) or 1

    def _local_shape(self, parameter: nn.Parameter) -> list[int]:
        shape = list(self.shapes[parameter])
        if (split := self.plan.splits.get(parameter)) and split.spans:
            shape[split.dim] = max(map(span_length, split.spans))
        return shape

    def num_elements(self, parameter: nn.Parameter) -> int:
        return math.prod(self._local_shape(parameter))

    def num_outputs(self, linear: nn.Module) -> int:
        return self._local_shape(linear.get_parameter("weight"))[is_transposed(linear)]

    def _num_inputs(self, linear: nn.Module) -> int:
        return self._local_shape(linear.get_parameter("weight"))[not is_transposed(linear)]

    def read(self, layer: nn.Module) -> LayerShape:
        members = set(layer.modules())
        regions = [region for region in self.plan.regions if region.module in members]
        in_attention = {child for region in regions if region.heads for child in region.module.children()}
        sizes: Counter[str] = Counter()
        for region in regions:
            sizes.update(self._of_region(region))
        for experts in members.intersection(self.plan.experts):
            sizes.update(self._of_experts(experts))
        for projection in (projection for projection in self.plan.loose if projection.module in members):
            sizes.update(num_reductions=1, whole_activations=_UNKNOWN * projection.features(False))
        for norm in filter(_is_norm, members - in_attention):
            sizes["layer_norm_width" if isinstance(norm, nn.LayerNorm) else "rms_norm_width"] += self.width
        return LayerShape(self._multiplications(shapes_within(layer)), **sizes)

    def _multiplications(self, weights: Iterable[nn.Parameter]) -> float:
        shares = ((weight, self.num_active / len(weight) if weight.dim() == 3 else 1) for weight in weights)
        return sum(self.num_elements(weight) * share for weight, share in shares)

    def _of_region(self, region: RegionPlan) -> dict[str, int]:
        inner = self._num_inputs(region.row.base)
        outputs = sum(self.num_outputs(column.base) for column in region.columns)
        children = list(region.module.children())
        sizes = dict(
            num_reductions=1,
            linear_inputs=inner + len(region.columns) * self.width,
            linear_sides=outputs + inner + 2 * self.width,
        )
        if region.heads:
            normed = any(map(_is_norm, children)) * (outputs + inner) // 2
            return dict(
                sizes,
                attention_width=inner,
                kv_width=max(outputs - inner, 0),
                num_heads=max(share.num_local_heads for share in region.heads),
                num_kv_heads=max(share.num_local_kv_heads for share in region.heads),
                head_norm_width=normed,
            )
        is_handwritten = any(type(child).__name__ == "NewGELUActivation" for child in children)
        kept = outputs + is_handwritten * _HANDWRITTEN_GELU * inner
        return dict(sizes, split_activations=kept, mlp_width=inner, gate_width=inner * (outputs > inner))

    def _of_experts(self, experts: nn.Module) -> dict[str, int]:
        down = experts.get_parameter("down_proj")
        inner = self.num_elements(down) // (len(down) * self.width)
        return dict(
            num_reductions=1,
            num_experts=len(down),
            routed_width=self.num_active * self.width,
            expert_multiplications=int(self._multiplications(experts.parameters())),
            expert_width=self.num_active * inner,
        )
