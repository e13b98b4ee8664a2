"""The sizes of a job's axes. Pure arithmetic, and the only place that multiplies degrees."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from colo_plugin.config import Settings

Axes = tuple[str, ...]

AXES: Axes = ("pp", "dp_replicate", "dp_shard", "tp")  # the grid, outermost first
BATCH: Axes = ("dp",)  # ranks that differ along these take different batches
REPLICA: Axes = ("pp", "cp", "tp")  # along these they share a batch
GRADIENT: Axes = ("dp_replicate", "dp_shard")  # a weight's gradient is averaged over these, which are dp x cp
ZERO: Axes = ("dp_shard",)  # the part of GRADIENT over which ZeRO shards
EXPERT_GRADIENT: Axes = ("expert_replicate", "expert_shard")  # the part of GRADIENT that holds the same experts
EXPERT_ZERO: Axes = ("expert_shard",)
PEERS: Axes = ("peers",)  # the smallest part of GRADIENT that holds both a rank's cp group and its ep group
STAGE_PEERS: Axes = ("peers", "tp")  # those with their tp ranks
EXPERT_WEIGHTS: Axes = ("pp", "ep", "tp")  # together, these ranks hold one copy of the experts
EXPERT_REPLICAS: Axes = ("pp", "peers", "tp")  # the fewest whole replicas that do


@dataclass(frozen=True)
class ParallelDims:
    """The ranks as a grid, outermost axis first.

    tp is innermost, so it stays inside a machine, and ZeRO's shards come next. pp is outermost: it sends the least.

    The ranks of `dp_replicate x dp_shard` are also cut in two other ways, each with its inner axis last:
    into `dp x cp`, and into `expert_replicate x expert_shard x ep`.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, settings: Settings, world_size: int) -> ParallelDims:
        """Meaningful only for settings that have no `layout_problems`."""
        averaged = max(world_size // (settings.pp * settings.cp * settings.tp), 1) * settings.cp
        dp_shard = math.gcd(settings.zero_shard_degree or averaged, averaged) if settings.zero else 1
        ep = math.gcd(settings.ep, averaged)
        return cls(settings.pp, averaged // dp_shard, dp_shard, settings.tp, settings.cp, ep)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    @property
    def dp(self) -> int:
        return self.size(*GRADIENT) // self.cp

    @property
    def replica(self) -> int:
        return self.size(*REPLICA)

    @property
    def expert_shard(self) -> int:
        return math.lcm(self.dp_shard, self.ep) // self.ep

    @property
    def expert_replicate(self) -> int:
        return self.size(*GRADIENT) // self.size("expert_shard", "ep")

    @property
    def peers(self) -> int:
        return math.lcm(self.cp, self.ep)

    @property
    def splits_weights(self) -> bool:
        """Whether ranks hold different weights even without ZeRO."""
        return self.size("pp", "ep", "tp") > 1

    def stride(self, axis: str) -> int:
        """How far apart two ranks are that are neighbours along `axis`."""
        return self.size(*_INNER_AXES[axis])

    def span(self, *axes: str) -> int:
        """How many consecutive ranks a group along `axes` stretches over."""
        return max((self.stride(axis) * self.size(axis) for axis in axes if self.size(axis) > 1), default=1)

    def index(self, rank: int, *axes: str) -> int:
        """A rank's place in its group along `axes`."""
        index = 0
        for axis in sorted(axes, key=self.stride, reverse=True):
            index = index * self.size(axis) + rank // self.stride(axis) % self.size(axis)
        return index

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: self.index(rank, axis) for axis in _INNER_AXES}

    def groups(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ along `axes` only."""
        found: defaultdict[int, list[int]] = defaultdict(list)
        for rank in range(self.size(*AXES)):
            found[rank - sum(self.index(rank, axis) * self.stride(axis) for axis in axes)].append(rank)
        return list(found.values())


_INNER_AXES: dict[str, Axes] = {
    **{axis: AXES[position + 1 :] for position, axis in enumerate(AXES)},
    "dp": ("cp", "tp"),
    "cp": ("tp",),
    "expert_replicate": ("expert_shard", "ep", "tp"),
    "expert_shard": ("ep", "tp"),
    "ep": ("tp",),
    "peers": ("tp",),
}


def layout_problems(settings: Settings, world_size: int, per_machine: int | None = None) -> list[str]:
    problems = _degree_problems(settings, world_size, per_machine)
    if settings.pp > 1 and settings.zero == 3:
        problems.append("zero_stage=3 under a pipeline would gather every microbatch. Use zero_stage 1 or 2.")
    if settings.zero_shard_degree and not settings.zero and not settings.leaves_layout_open:
        problems.append("zero_shard_degree says over how many ranks ZeRO shards. Set zero_stage 1 to 3, or remove it.")
    if settings.sequence_parallel and settings.cp > 1:
        problems.append("sequence_parallel and cp_degree both split the tokens. Remove sequence_parallel.")
    if settings.leaves_layout_open and settings.pp_cuts is None:
        return problems
    if settings.sequence_parallel and settings.tp == 1:
        problems.append("sequence_parallel splits over the tensor-parallel ranks. Set tp_degree, or remove it.")
    num_cuts = settings.pp * settings.virtual_stages_per_rank - 1
    if settings.pp_cuts is not None and len(settings.pp_cuts) != num_cuts:
        problems.append(
            f"pp_cuts has {len(settings.pp_cuts)} entries, but pp_degree={settings.pp} with this schedule needs "
            f"{num_cuts}: the first layer of each stage after the first."
        )
    return problems


def _degree_problems(settings: Settings, world_size: int, per_machine: int | None) -> list[str]:
    dims = ParallelDims.of(settings, world_size)
    if world_size % dims.replica:
        nearest = sorted({dims.dp * dims.replica, math.ceil(world_size / dims.replica) * dims.replica})
        cp = f" x cp_degree={dims.cp}" if dims.cp > 1 else ""
        return [
            f"tp_degree={dims.tp} x pp_degree={dims.pp}{cp} needs a multiple of {dims.replica} processes, but "
            f"{world_size} were launched. Launch {' or '.join(map(str, nearest))} (num_processes), "
            f"or choose degrees whose product divides {world_size}."
        ]
    problems = []
    if per_machine and per_machine % dims.tp:
        problems.append(
            f"tp_degree={dims.tp} would span machines of {per_machine} processes each. Choose a tp_degree "
            f"that divides {per_machine}, and use pp_degree or zero_stage across machines."
        )
    averaged = dims.size(*GRADIENT)
    kind = "data- and context-parallel" if dims.cp > 1 else "data-parallel"
    for name in ("zero_shard_degree", "ep_degree"):
        if averaged % (degree := getattr(settings, name) or 1):
            problems.append(
                f"{name}={degree} must divide the {averaged} {kind} ranks "
                f"({world_size} processes, {dims.size('pp', 'tp')} for each copy of the model). "
                f"Choose from {', '.join(map(str, divisors(averaged)))}."
            )
    return problems


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
