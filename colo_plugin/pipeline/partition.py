"""Where to cut a model's layers, and which stage holds each weight. It reads shapes and names only."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from colo_plugin.config import Settings
from colo_plugin.params.structure import ModelStructure, is_within, shapes_within

# For a loop whose rows the planner cannot see. The head runs on labelled positions only, often half of them.
ASSUMED_HEAD_COST = 0.65
_FEEDS_THE_LAYERS = re.compile(r"vision|visual|audio|projector|embed|\bwpe\b")
_INSTEAD = "Use tp_degree or zero_stage=3 instead of pp_degree."


@dataclass(frozen=True)
class Partition:
    """Virtual stage `v` runs layers `bounds[v]` to `bounds[v + 1]`, on pipeline stage `v % num_stages`."""

    bounds: tuple[int, ...]
    num_stages: int

    @property
    def num_virtual_stages(self) -> int:
        return len(self.bounds) - 1

    def layers_of(self, virtual_stage: int) -> range:
        return range(self.bounds[virtual_stage], self.bounds[virtual_stage + 1])

    def virtual_stages_of(self, pp_stage: int) -> range:
        return range(pp_stage, self.num_virtual_stages, self.num_stages)

    def stage_of(self, layer: int) -> int:
        return (bisect.bisect_right(self.bounds, layer) - 1) % self.num_stages


def balance(costs: Sequence[float], num_virtual_stages: int) -> tuple[int, ...]:
    """Bounds of non-empty runs that make the dearest as cheap as can be, and the others nearly equal."""
    sums = list(itertools.accumulate(costs, initial=0.0))

    def earliest_starts(limit: float) -> list[int]:
        """Where the last 0, 1, 2, ... runs can start, if none may cost more than `limit`."""
        starts = [len(costs)]
        for _ in range(num_virtual_stages):
            starts.append(bisect.bisect_left(sums, sums[starts[-1]] - limit))
        return starts

    low, limit = 0.0, sums[-1] + 1
    for _ in range(40):
        middle = (low + limit) / 2
        low, limit = (middle, limit) if earliest_starts(middle)[-1] else (low, middle)
    starts, bounds = earliest_starts(limit), [0]
    for num_left in range(num_virtual_stages - 1, 0, -1):
        spent = sums[bounds[-1]]
        fair = spent + (sums[-1] - spent) / (num_left + 1)
        stops = range(max(bounds[-1] + 1, starts[num_left]), len(costs) - num_left + 1)
        bounds.append(min((abs(sums[stop] - fair), stop) for stop in stops if sums[stop] - limit <= spent)[1])
    return (*bounds, len(costs))


def layer_costs(structure: ModelStructure, head_cost: float) -> list[float]:
    """Multiplications a token. Those of the head count `head_cost` each, in the last layer."""
    num_active = getattr(structure.config, "num_experts_per_tok", None)

    def cost(shape: torch.Size) -> float:
        is_experts = len(shape) == 3 and isinstance(num_active, int)
        return shape.numel() * (min((num_active or 1) / shape[0], 1) if is_experts else 1)

    costs = [float(sum(map(cost, shapes_within(layer).values()))) for layer in structure.layers]
    if costs and structure.heads:
        costs[-1] += structure.heads[0].weight.numel() * head_cost  # type: ignore[operator]
    return costs


def pipeline_problems(structure: ModelStructure, settings: Settings) -> list[str]:
    num_layers, num_virtual_stages = len(structure.layers), settings.pp * settings.virtual_stages_per_rank
    if settings.pp == 1:
        return []
    if structure.is_encoder_decoder:
        return [f"An encoder-decoder cannot be cut into pipeline stages. {_INSTEAD}"]
    if not num_layers or structure.sample is None:
        return [f"Pipeline stages need a transformers model that reads tokens through a list of layers. {_INSTEAD}"]
    if getattr(structure.config, "layerdrop", 0):
        return ["Pipeline stages cannot skip layers at random. Set layerdrop=0 in the model's config."]
    if num_virtual_stages > num_layers:
        most = num_layers // settings.virtual_stages_per_rank
        return [
            f"pp_degree={settings.pp} needs {num_virtual_stages} layers with this schedule, and the model "
            f"has {num_layers}. "
            + (f"Use pp_degree={most} or less, and tp_degree or zero_stage for the rest." if most > 1 else _INSTEAD)
        ]
    if settings.pp_cuts and settings.pp_cuts[-1] >= num_layers:
        return [f"pp_cuts={list(settings.pp_cuts)} must lie between 1 and {num_layers - 1}, the model's last layer."]
    return []


def partition_layers(structure: ModelStructure, settings: Settings) -> Partition:
    if settings.pp == 1:
        return Partition((0, len(structure.layers)), 1)
    if settings.pp_cuts:
        return Partition((0, *settings.pp_cuts, len(structure.layers)), settings.pp)
    costs = layer_costs(structure, ASSUMED_HEAD_COST if settings.head_cost is None else settings.head_cost)
    return Partition(balance(costs, settings.pp * settings.virtual_stages_per_rank), settings.pp)


def assign_stages(
    structure: ModelStructure, partition: Partition, read_early: Collection[str] = ()
) -> dict[str, tuple[int, ...]]:
    """The pipeline stages that hold each parameter. `read_early` were seen in use before the first layer."""
    if partition.num_stages == 1:
        return dict.fromkeys(structure.parameters, (0,))
    stack = next(iter(structure.stacks))
    heads = {member for head in structure.heads for member in head.modules()}
    found: defaultdict[str, set[int]] = defaultdict(set)
    for path, module, name in structure.uses:
        if path != stack and is_within(path, stack):
            found[name].add(partition.stage_of(int(path[len(stack) + 1 :].split(".")[0])))
        else:
            is_early = name in read_early or module in structure.embeddings or _feeds(path, structure)
            found[name].add(0 if is_early and module not in heads else partition.num_stages - 1)
    return {name: tuple(sorted(pp_stages)) for name, pp_stages in found.items()}


def assign_buffers(
    structure: ModelStructure,
    partition: Partition,
    pp_stages: Mapping[str, tuple[int, ...]],
    used_early: Collection[str],
) -> dict[str, int]:
    """The pipeline stage on which each buffer gets its true updates. `pp_stages` are those of the parameters."""
    stack = next(iter(structure.stacks), "")

    def stage_of(prefix: str, path: str) -> int:
        if partition.num_stages == 1:
            return 0
        if prefix != stack and is_within(prefix, stack):
            return partition.stage_of(int(prefix[len(stack) + 1 :].split(".")[0]))
        beside = {stages for name, stages in pp_stages.items() if name.rpartition(".")[0] == prefix}
        is_early = (
            path in used_early or _feeds(prefix, structure) or (beside == {(0,)} and not is_within(stack, prefix))
        )
        return 0 if is_early else partition.num_stages - 1

    paths = [(prefix, f"{prefix}.{name}".lstrip(".")) for prefix, m in structure.modules.items() for name in m._buffers]
    return {path: stage_of(prefix, path) for prefix, path in paths}


def _feeds(name: str, structure: ModelStructure) -> bool:
    """For modules that a probe with text alone never reaches. Anything registered after the layers follows them."""
    before = itertools.takewhile(lambda other: other != next(iter(structure.stacks)), structure.modules)
    return bool(_FEEDS_THE_LAYERS.search(name)) and ("embed" not in name or name in before)
