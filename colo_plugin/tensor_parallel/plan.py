"""Decides how each weight is split. It reads shapes and names only, so it runs on a model with no weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from colo_plugin.params.structure import ModelStructure, is_transposed, is_within, lineage, weight_shape
from colo_plugin.tensor.layout import Shard, Spans, even_spans
from colo_plugin.tensor_parallel.heads import HeadShare, share_heads

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_KV_NAME = re.compile(r"(w?[kv]|key|value|kv_b)(_proj|_lin)?")


@dataclass(eq=False)
class Projection:
    """A linear layer, with its low-rank adapters if it has any."""

    name: str
    module: nn.Module
    base: nn.Module
    adapter_inputs: list[nn.Module]
    adapter_outputs: list[nn.Module]
    style: str | None
    is_row: bool = False  # split along its inputs, not its outputs

    def features(self, of_input: bool) -> int:
        return weight_shape(self.base)[of_input != is_transposed(self.base)]

    @property
    def leaf_name(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass
class RegionPlan:
    """A module in which the ranks can work on their own heads or features, from its columns to its row."""

    module: nn.Module
    columns: list[Projection]
    row: Projection
    heads: list[HeadShare] | None


@dataclass
class TensorPlan:
    """How each parameter is split, and the blocks that the split layers form."""

    splits: dict[nn.Parameter, Shard] = field(default_factory=dict)
    regions: list[RegionPlan] = field(default_factory=list)
    experts: list[nn.Module] = field(default_factory=list)
    expert_adapters: list[nn.Module] = field(default_factory=list)  # replicated, with partial gradients
    loose: list[Projection] = field(default_factory=list)  # split, and gathered straight away


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{pattern}")


def plan_tensor_parallel(structure: ModelStructure, tp: int) -> TensorPlan:
    return find_splits(structure, tp) if tp > 1 else TensorPlan()


def find_splits(structure: ModelStructure, tp: int) -> TensorPlan:
    """On one rank too, where the plan only describes the model's blocks."""
    return _Planner(structure, tp).plan


class _Planner:
    def __init__(self, structure: ModelStructure, tp: int) -> None:
        self.structure = structure
        self.tp = tp
        self.plan = TensorPlan()
        self.uses = Counter(p for module in structure.modules.values() for p in module.parameters(recurse=False))
        self._split_vocabulary()
        free = self._projections()
        for row in sorted((p for p in free if p.style == "rowwise"), key=lambda p: -p.name.count(".")):
            self._add_region(row, free)
        for name, module in structure.modules.items():
            if self._style(name) != "replicate" and self._split_experts(module):
                self.plan.experts.append(module)
                self.plan.expert_adapters += structure.weight_adapters.get(module, [])
        # Inside attention, another layer's gather would mix whole gradients with partial ones.
        closed = {member for region in self.plan.regions if region.heads for member in region.module.modules()}
        for projection in free:
            sides = projection.features(True), projection.features(False)
            is_large = min(sides) * 4 >= structure.width and any(
                is_within(projection.name, s) for s in structure.stacks
            )
            if (projection.style or is_large) and projection.module not in closed and sides[1] >= tp:
                self._split(projection, self._even(sides[1]))
                self.plan.loose.append(projection)

    def _style(self, name: str) -> str | None:
        return next((style for pattern, style in self.structure.styles if matches(name, pattern)), None)

    def _even(self, length: int, copies: int = 1, scale: int = 1) -> list[Spans]:
        return [
            tuple(((copy * length + start) * scale, (copy * length + stop) * scale) for copy in range(copies))
            for start, stop in even_spans(length, self.tp)
        ]

    def _split_vocabulary(self) -> None:
        ends = self.structure.embeddings + self.structure.heads
        kept = {
            p for name, m in self.structure.modules.items() if m in ends and self._style(name) == "replicate"
            for p in m.parameters()
        }  # fmt: skip
        for module in ends:
            if module.weight not in kept and len(module.weight) >= self.tp:  # type: ignore[arg-type]
                for parameter in (module.weight, getattr(module, "bias", None)):
                    if isinstance(parameter, nn.Parameter):
                        self.plan.splits[parameter] = Shard(0, tuple(self._even(len(parameter))))

    def _projections(self) -> list[Projection]:
        structure, found = self.structure, []
        members = {m for base, inputs, outputs in structure.adapted.values() for m in (base, *inputs, *outputs)}
        for name, module in structure.modules.items():
            base, inputs, outputs = structure.adapted.get(module, (module, [], []))
            is_free = module not in members and base in structure.linears and base not in structure.heads
            if is_free and all(self.uses[p] == 1 for p in base.parameters()) and self._style(name) != "replicate":
                found.append(Projection(name, module, base, inputs, outputs, self._style(name)))
        return found

    def _add_region(self, row: Projection, free: list[Projection]) -> None:
        for ancestor in reversed(lineage(row.name)[-2:]):
            columns = [p for p in free if p.style not in (None, "rowwise") and is_within(p.name, ancestor)]
            if columns:
                break
        else:
            return
        parent = self.structure.modules[lineage(columns[0].name)[-1]]
        is_attention = re.search("Attention|Attn|MLA", type(parent).__name__)
        heads = self._share_heads(parent, columns, row) if is_attention else None
        if is_attention and heads is None:
            return
        spans = [self._spans(projection, row, heads) for projection in (*columns, row)]
        if all(spans):
            row.is_row = True
            for projection, its_spans in zip((*columns, row), spans, strict=True):
                self._split(projection, its_spans)
                free.remove(projection)
            self.plan.regions.append(RegionPlan(self.structure.modules[ancestor], columns, row, heads))

    def _share_heads(self, attention: nn.Module, columns: list[Projection], row: Projection) -> list[HeadShare] | None:
        width, size = row.features(True), _first_number([attention], _HEAD_SIZES)
        num_heads = width // size if size else _first_number([attention, self.structure.config], HEAD_COUNTS)
        if not num_heads or width % num_heads:
            return None
        sizes = {_role(column): column.features(False) // (width // num_heads) for column in columns}
        if any(column.leaf_name.startswith("kv_b") for column in columns):  # latent attention: one KV head a query
            return share_heads(num_heads, num_heads, self.tp)
        fused = sizes.get("qkv") or sizes.get("grouped_qkv")
        return share_heads(num_heads, (fused - num_heads) // 2 if fused else sizes.get("kv", 0), self.tp)

    def _spans(self, projection: Projection, row: Projection, heads: list[HeadShare] | None) -> list[Spans]:
        length, width = projection.features(projection is row), row.features(True)
        if heads:
            spans = [share.spans(_role(projection), length) for share in heads]
            return [span for span in spans if span] if all(spans) else []
        return self._even(width, length // width) if length in (width, 2 * width) and width >= self.tp else []

    def _split(self, projection: Projection, spans: list[Spans]) -> None:
        adapters = projection.adapter_inputs if projection.is_row else projection.adapter_outputs
        linear: Any
        for linear in (projection.base, *adapters):
            self.plan.splits[linear.weight] = Shard(int(projection.is_row != is_transposed(linear)), tuple(spans))
            if linear.bias is not None and not projection.is_row:
                self.plan.splits[linear.bias] = Shard(0, tuple(spans))

    def _split_experts(self, module: nn.Module) -> bool:
        """Experts stacked in one tensor are each split like an MLP, so no rank waits for a popular one."""
        own = dict(module.named_parameters(recurse=False))
        up_name = "gate_up_proj" if "gate_up_proj" in own else "up_proj"
        up, down = own.get(up_name), own.get("down_proj")
        if up is None or down is None or up.dim() != 3 or down.dim() != 3:
            return False
        copies = 2 if up_name == "gate_up_proj" else 1
        is_flipped = getattr(module, "is_transposed", up.shape[1] != copies * down.shape[2])
        up_dim, down_dim = (2, 1) if is_flipped else (1, 2)
        width = down.shape[down_dim]
        if up.shape[up_dim] != copies * width or width < self.tp:
            return False
        # Grouped matmuls need rows that are a multiple of 16 bytes.
        unit = 8 if width % 8 == 0 and width >= 8 * self.tp else 1
        is_interleaved = not getattr(module, "is_concatenated", True)
        spans = self._even(width // unit, *((1, unit * copies) if is_interleaved else (copies, unit)))
        self.plan.splits[up] = Shard(up_dim, tuple(spans))
        self.plan.splits[down] = Shard(down_dim, tuple(self._even(width // unit, 1, unit)))
        if (bias := own.get(f"{up_name}_bias")) is not None:
            self.plan.splits[bias] = Shard(1, tuple(spans))
        return True


def _role(projection: Projection) -> str:
    if projection.style in ("qkv", "grouped_qkv"):
        return projection.style
    return "kv" if _KV_NAME.fullmatch(projection.leaf_name) else "q"


def _first_number(owners: Sequence[object], names: Sequence[str]) -> int:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
