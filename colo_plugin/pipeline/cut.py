"""Where to cut a model's layers, and which rank holds each weight. It reads shapes and names only."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn

from colo_plugin.config import Settings
from colo_plugin.ops.anatomy import Anatomy, is_within

# The head runs on labelled positions only, which in fine-tuning is often half of them.
HEAD_COST_SHARE = 0.65
_FEEDS_THE_LAYERS = re.compile(r"vision|visual|audio|projector|embed|\bwpe\b")
_INSTEAD = "Use tp_degree or zero_stage=3 instead of pp_degree."


@dataclass(frozen=True)
class Cut:
    bounds: tuple[int, ...]  # part p runs layers bounds[p] to bounds[p + 1]
    num_ranks: int

    @property
    def num_parts(self) -> int:
        return len(self.bounds) - 1

    def layers_of(self, part: int) -> range:
        return range(self.bounds[part], self.bounds[part + 1])

    def parts_of(self, rank: int) -> range:
        return range(rank, self.num_parts, self.num_ranks)

    def rank_of(self, layer: int) -> int:
        return (bisect.bisect_right(self.bounds, layer) - 1) % self.num_ranks


def balance(costs: Sequence[float], num_parts: int) -> tuple[int, ...]:
    """Bounds of `num_parts` non-empty runs that make the dearest as cheap as can be, and the others nearly equal."""
    sums = list(itertools.accumulate(costs, initial=0.0))

    def earliest_starts(limit: float) -> list[int]:
        """Where the last 0, 1, 2, ... runs can start, if none may cost more than `limit`."""
        starts = [len(costs)]
        for _ in range(num_parts):
            starts.append(bisect.bisect_left(sums, sums[starts[-1]] - limit))
        return starts

    low, limit = 0.0, sums[-1] + 1
    for _ in range(40):
        middle = (low + limit) / 2
        low, limit = (middle, limit) if earliest_starts(middle)[-1] else (low, middle)
    starts, bounds = earliest_starts(limit), [0]
    for num_left in range(num_parts - 1, 0, -1):
        spent = sums[bounds[-1]]
        fair = spent + (sums[-1] - spent) / (num_left + 1)
        stops = range(max(bounds[-1] + 1, starts[num_left]), len(costs) - num_left + 1)
        bounds.append(min((abs(sums[stop] - fair), stop) for stop in stops if sums[stop] - limit <= spent)[1])
    return (*bounds, len(costs))


def layer_costs(anatomy: Anatomy) -> list[float]:
    """Multiplications a token, with the head counted in the last layer."""
    num_active = getattr(anatomy.config, "num_experts_per_tok", None)

    def cost(parameter: nn.Parameter) -> float:
        is_experts = parameter.dim() == 3 and isinstance(num_active, int)
        return parameter.numel() * (min((num_active or 1) / len(parameter), 1) if is_experts else 1)

    costs = [float(sum(map(cost, layer.parameters()))) for layer in anatomy.layers]
    if costs and anatomy.heads:
        costs[-1] += anatomy.heads[0].weight.numel() * HEAD_COST_SHARE  # type: ignore[operator]
    return costs


def pipeline_problems(anatomy: Anatomy, settings: Settings) -> list[str]:
    num_layers, num_parts = len(anatomy.layers), settings.pp * settings.parts_per_rank
    if settings.pp == 1:
        return []
    if anatomy.is_encoder_decoder:
        return [f"An encoder-decoder cannot be cut into pipeline stages. {_INSTEAD}"]
    if not num_layers or anatomy.sample is None:
        return [f"Pipeline stages need a transformers model that reads tokens through a list of layers. {_INSTEAD}"]
    if getattr(anatomy.config, "layerdrop", 0):
        return ["Pipeline stages cannot skip layers at random. Set layerdrop=0 in the model's config."]
    if num_parts > num_layers:
        most = num_layers // settings.parts_per_rank
        return [
            f"pp_degree={settings.pp} needs {num_parts} layers with this schedule, and the model has {num_layers}. "
            + (f"Use pp_degree={most} or less, and tp_degree or zero_stage for the rest." if most > 1 else _INSTEAD)
        ]
    if settings.pp_cuts and settings.pp_cuts[-1] >= num_layers:
        return [f"pp_cuts={list(settings.pp_cuts)} must lie between 1 and {num_layers - 1}, the model's last layer."]
    return []


def cut_layers(anatomy: Anatomy, settings: Settings) -> Cut:
    if settings.pp_cuts:
        return Cut((0, *settings.pp_cuts, len(anatomy.layers)), settings.pp)
    return Cut(balance(layer_costs(anatomy), settings.pp * settings.parts_per_rank), settings.pp)


def holders(anatomy: Anatomy, cut: Cut, read_early: Collection[int] = ()) -> dict[int, tuple[int, ...]]:
    """The ranks that hold each parameter, by its id. `read_early` are those seen in use before the first layer."""
    stack, found = next(iter(anatomy.stacks)), dict[int, set[int]]()
    heads = {member for head in anatomy.heads for member in head.modules()}
    for name, module in anatomy.root.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            if name != stack and is_within(name, stack):
                rank = cut.rank_of(int(name[len(stack) + 1 :].split(".")[0]))
            else:
                is_early = id(parameter) in read_early or module in anatomy.embeddings or _feeds(name, anatomy)
                rank = 0 if is_early and module not in heads else cut.num_ranks - 1
            found.setdefault(id(parameter), set()).add(rank)
    return {key: tuple(sorted(ranks)) for key, ranks in found.items()}


def _feeds(name: str, anatomy: Anatomy) -> bool:
    """For modules that a probe with text alone never reaches. Anything registered after the layers follows them."""
    before = itertools.takewhile(lambda other: other != next(iter(anatomy.stacks)), anatomy.modules)
    return bool(_FEEDS_THE_LAYERS.search(name)) and ("embed" not in name or name in before)
