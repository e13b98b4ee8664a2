"""Schedules, as pure lists of actions for each rank.

Virtual stage `v` lives on rank `v % num_ranks`. Only `interleaved` has more virtual stages than ranks.
"""

from __future__ import annotations

from collections import deque
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class Step(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"  # input and weight gradients together
    INPUT_GRADIENT = "I"
    WEIGHT_GRADIENT = "W"


class Costs(NamedTuple):
    """How long each pass of a virtual stage takes, in any unit."""

    forward: int
    input_gradient: int
    weight_gradient: int

    def of(self, step: Step) -> int:
        if step == Step.BACKWARD:
            return self.input_gradient + self.weight_gradient
        return self[[Step.FORWARD, Step.INPUT_GRADIENT, Step.WEIGHT_GRADIENT].index(step)]


EQUAL_COSTS = Costs(1, 1, 1)
# Attention and the norms add nothing to the weight gradients. On a timeline that knows it, a transfer falls beside a
# weight gradient, which hides it. Equal costs would tie it into one group with a transfer that is needed at once.
TYPICAL_COSTS = Costs(4, 5, 3)


class Compute(NamedTuple):
    """One pass of one virtual stage over one microbatch."""

    step: Step
    virtual_stage: int
    microbatch: int


class Message(NamedTuple):
    """An activation (to the next virtual stage) or its gradient (to the previous one)."""

    source: int
    target: int
    microbatch: int


class Exchange(NamedTuple):
    """Transfers that start as one group."""

    sends: tuple[Message, ...]
    receives: tuple[Message, ...]


Action = Compute | Exchange


def needs(compute: Compute, num_virtual_stages: int) -> Message | None:
    source = compute.virtual_stage + (-1 if compute.step == Step.FORWARD else 1)
    is_real = compute.step != Step.WEIGHT_GRADIENT and 0 <= source < num_virtual_stages
    return Message(source, compute.virtual_stage, compute.microbatch) if is_real else None


def gives(compute: Compute, num_virtual_stages: int) -> Message | None:
    target = compute.virtual_stage + (1 if compute.step == Step.FORWARD else -1)
    is_real = compute.step != Step.WEIGHT_GRADIENT and 0 <= target < num_virtual_stages
    return Message(compute.virtual_stage, target, compute.microbatch) if is_real else None


def _alternate(forwards: list[Compute], backwards: list[Compute], num_warmup: int) -> list[Compute]:
    steady = [compute for pair in zip(forwards[num_warmup:], backwards, strict=False) for compute in pair]
    return forwards[:num_warmup] + steady + backwards[len(steady) // 2 :]


def _each(step: Step, rank: int, num_microbatches: int) -> list[Compute]:
    return [Compute(step, rank, microbatch) for microbatch in range(num_microbatches)]


def gpipe(rank: int, num_ranks: int, num_microbatches: int) -> list[Compute]:
    return _each(Step.FORWARD, rank, num_microbatches) + _each(Step.BACKWARD, rank, num_microbatches)


def one_f_one_b(rank: int, num_ranks: int, num_microbatches: int, backward: Step = Step.BACKWARD) -> list[Compute]:
    """A rank holds at most `num_ranks - rank` microbatches."""
    forwards, backwards = (_each(step, rank, num_microbatches) for step in (Step.FORWARD, backward))
    return _alternate(forwards, backwards, num_ranks - rank - 1)


def zero_bubble(rank: int, num_ranks: int, num_microbatches: int) -> list[Compute]:
    """1F1B with weight gradients `rank` microbatches late, so that every rank holds what 1F1B's first does."""
    order, late = [], deque(_each(Step.WEIGHT_GRADIENT, rank, num_microbatches))
    for compute in one_f_one_b(rank, num_ranks, num_microbatches, Step.INPUT_GRADIENT):
        order.append(compute)
        if compute.step == Step.INPUT_GRADIENT and compute.microbatch >= rank:
            order.append(late.popleft())
    return order + list(late)


def interleaved(rank: int, num_ranks: int, num_microbatches: int) -> list[Compute]:
    """Two virtual stages a rank, in rounds of `num_ranks` microbatches. A short last round is a full one with gaps."""

    def rounds(step: Step, virtual_stages: tuple[int, int]) -> list[Compute]:
        starts = range(0, num_microbatches, num_ranks)
        return [
            Compute(step, virtual_stage, start + i)
            for start in starts
            for virtual_stage in virtual_stages
            for i in range(num_ranks)
        ]

    early, late = rank, rank + num_ranks
    num_warmup = 2 * (num_ranks - rank - 1) + num_ranks
    order = _alternate(rounds(Step.FORWARD, (early, late)), rounds(Step.BACKWARD, (late, early)), num_warmup)
    return [compute for compute in order if compute.microbatch < num_microbatches]


ORDERS = {"gpipe": gpipe, "1f1b": one_f_one_b, "interleaved": interleaved, "zero-bubble": zero_bubble}


def orders_of(name: str, num_ranks: int, num_microbatches: int) -> list[list[Compute]]:
    return [ORDERS[name](rank, num_ranks, num_microbatches) for rank in range(num_ranks)]


def count_virtual_stages(orders: list[list[Compute]]) -> int:
    return 1 + max(compute.virtual_stage for compute in orders[-1])


def start_times(orders: list[list[Compute]], costs: Costs) -> list[list[int]]:
    """When each computation starts if transfers take no time."""
    num_virtual_stages, arrivals = count_virtual_stages(orders), dict[Message | None, int]()
    starts: list[list[int]] = [[] for _ in orders]
    clocks, awake = [0] * len(orders), deque(range(len(orders)))
    while awake:
        rank = awake.popleft()
        while len(starts[rank]) < len(orders[rank]):
            compute = orders[rank][len(starts[rank])]
            if (needed := needs(compute, num_virtual_stages)) and needed not in arrivals:
                break
            starts[rank].append(max(clocks[rank], arrivals.get(needed, 0)))
            clocks[rank] = starts[rank][-1] + costs.of(compute.step)
            if message := gives(compute, num_virtual_stages):
                arrivals[message] = clocks[rank]
                awake.append(message.target % len(orders))
    if list(map(len, starts)) != list(map(len, orders)):
        raise ValueError("These orders of computation wait for each other.")
    return starts


@lru_cache(maxsize=16)
def build_schedule(name: str, num_ranks: int, num_microbatches: int) -> list[list[Action]]:
    """Each rank's actions.

    Both ends list a transfer at the moment when it is produced on one shared timeline. All the lists are then views
    of a single order, so they cannot deadlock even if every send blocks, and they match up without tags.
    """
    orders = orders_of(name, num_ranks, num_microbatches)
    num_virtual_stages = count_virtual_stages(orders)
    events: list[list[tuple[int, int, Compute | Message]]] = [[] for _ in orders]
    for rank, (order, starts) in enumerate(zip(orders, start_times(orders, TYPICAL_COSTS), strict=True)):
        for compute, start in zip(order, starts, strict=True):
            events[rank].append((start, 1, compute))
            if message := gives(compute, num_virtual_stages):
                for end in (rank, message.target % num_ranks):
                    events[end].append((start + TYPICAL_COSTS.of(compute.step), 0, message))
    return [_group_transfers(sorted(its_events), rank, num_ranks) for rank, its_events in enumerate(events)]


def _group_transfers(events: list[tuple[int, int, Compute | Message]], rank: int, num_ranks: int) -> list[Action]:
    actions: list[Action] = []
    moment = None
    for time, _, event in events:
        if isinstance(event, Compute):
            actions.append(event)
            continue
        group = actions.pop() if time == moment else Exchange((), ())
        assert isinstance(group, Exchange)
        if event.source % num_ranks == rank:
            actions.append(Exchange((*group.sends, event), group.receives))
        else:
            actions.append(Exchange(group.sends, (*group.receives, event)))
        moment = time
    return actions


@lru_cache(maxsize=256)
def idle_share(name: str, num_ranks: int, num_microbatches: int, costs: Costs = EQUAL_COSTS) -> float:
    """The share of a step that a rank waits, if the stages are alike and transfers take no time."""
    orders = orders_of(name, num_ranks, num_microbatches)
    timelines = zip(orders, start_times(orders, costs), strict=True)
    end = max(starts[-1] + costs.of(order[-1].step) for order, starts in timelines)
    return 1 - sum(costs.of(compute.step) for compute in orders[0]) / end
