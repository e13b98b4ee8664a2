"""The sizes of a job's axes. Pure arithmetic, and the only place that multiplies degrees."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from colo_plugin.config import Settings

Axes = tuple[str, ...]

BATCH: Axes = ("dp_replicate", "dp_shard")  # ranks that differ along these take different batches
REPLICA: Axes = ("pp", "tp")  # along these they share a batch, and one copy of the model
GRADIENT: Axes = BATCH  # a weight's gradient is averaged over these
ZERO: Axes = ("dp_shard",)  # the part of GRADIENT over which ZeRO shards


@dataclass(frozen=True)
class ParallelDims:
    """The ranks as a grid, outermost axis first.

    tp is innermost, so it stays inside a machine, and ZeRO's shards come next. pp is outermost: it sends the least.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1

    @classmethod
    def of(cls, settings: Settings, world_size: int) -> ParallelDims:
        """Meaningful only for settings that have no `layout_problems`."""
        replica = cls(pp=settings.pp, tp=settings.tp)
        dp = max(world_size // replica.size(*REPLICA), 1)
        dp_shard = math.gcd(settings.zero_shard_degree or dp, dp) if settings.zero else 1
        return cls(settings.pp, dp // dp_shard, dp_shard, settings.tp)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    @property
    def dp(self) -> int:
        return self.size(*BATCH)

    @property
    def replica(self) -> int:
        return self.size(*REPLICA)

    def stride(self, axis: str) -> int:
        """How far apart two ranks are that are neighbours along `axis`."""
        return self.size(*AXES[AXES.index(axis) + 1 :])

    def span(self, *axes: str) -> int:
        """How many consecutive ranks a group along `axes` stretches over."""
        return max((self.stride(axis) * self.size(axis) for axis in axes if self.size(axis) > 1), default=1)

    def index(self, rank: int, *axes: str) -> int:
        """A rank's place in its group along `axes`."""
        index = 0
        for axis in sorted(axes, key=AXES.index):
            index = index * self.size(axis) + rank // self.stride(axis) % self.size(axis)
        return index


AXES: Axes = tuple(field.name for field in fields(ParallelDims))


def layout_problems(settings: Settings, world_size: int, per_machine: int | None = None) -> list[str]:
    problems = _degree_problems(settings, world_size, per_machine)
    if settings.pp > 1 and settings.zero == 3:
        problems.append("zero_stage=3 under a pipeline would gather every microbatch. Use zero_stage 1 or 2.")
    if settings.zero_shard_degree and not settings.zero and not settings.leaves_layout_open:
        problems.append("zero_shard_degree says over how many ranks ZeRO shards. Set zero_stage 1 to 3, or remove it.")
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
        return [
            f"tp_degree={dims.tp} x pp_degree={dims.pp} needs a multiple of {dims.replica} processes, but "
            f"{world_size} were launched. Launch {' or '.join(map(str, nearest))} (num_processes), "
            f"or choose degrees whose product divides {world_size}."
        ]
    problems = []
    if per_machine and per_machine % dims.tp:
        problems.append(
            f"tp_degree={dims.tp} would span machines of {per_machine} processes each. Choose a tp_degree "
            f"that divides {per_machine}, and use pp_degree or zero_stage across machines."
        )
    if dims.dp % (settings.zero_shard_degree or 1):
        problems.append(
            f"zero_shard_degree={settings.zero_shard_degree} must divide the {dims.dp} data-parallel ranks "
            f"({world_size} processes, {dims.replica} for each copy of the model). "
            f"Choose from {', '.join(map(str, divisors(dims.dp)))}."
        )
    return problems


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
