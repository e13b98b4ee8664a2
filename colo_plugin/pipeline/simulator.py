"""Runs action lists under NCCL's strictest rules, with no process and no tensor."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from colo_plugin.pipeline.schedule import (
    EQUAL_COSTS,
    Action,
    Compute,
    Exchange,
    Message,
    Step,
    count_virtual_stages,
    gives,
    needs,
)

_DURATIONS = {step: EQUAL_COSTS.of(step) for step in Step}


class BrokenSchedule(Exception):
    pass


@dataclass
class Lane:
    """One rank's progress."""

    actions: deque[Action]
    clock: int = 0
    unmatched: int = 0  # transfers of its current group that the other end has not reached
    has: set[Message | None] = field(default_factory=lambda: {None})
    timeline: list[tuple[int, Compute]] = field(default_factory=list)


def simulate(schedule: list[list[Action]], costs: Mapping[Step, int] = _DURATIONS) -> list[Lane]:
    """A group blocks its rank until all its transfers are matched. They match in order between two ranks, untagged."""
    lanes, num_ranks = [Lane(deque(actions)) for actions in schedule], len(schedule)
    num_virtual_stages = count_virtual_stages([[action for action in schedule[-1] if isinstance(action, Compute)]])
    posted: dict[tuple[int, int, bool], deque[tuple[Message, int]]] = defaultdict(deque)
    awake = deque(range(num_ranks))

    def post(rank: int, group: Exchange) -> None:
        lane, now = lanes[rank], lanes[rank].clock
        for message in (*group.sends, *group.receives):
            is_send, link = message in group.sends, (message.source % num_ranks, message.target % num_ranks)
            if is_send and message not in lane.has:
                raise BrokenSchedule(f"Rank {rank} sends {message} before it exists.")
            if not (waiting := posted[*link, not is_send]):
                posted[*link, is_send].append((message, now))
                lane.unmatched += 1
                continue
            other, since = waiting.popleft()
            if other != message:
                raise BrokenSchedule(f"{message} would be matched with {other}.")
            peer = lanes[link[is_send]]
            lane.clock, peer.clock = max(lane.clock, since), max(peer.clock, now)
            peer.unmatched -= 1
            awake.append(link[is_send])
        lane.has.update(group.receives)

    while awake:
        lane = lanes[rank := awake.popleft()]
        while lane.actions and not lane.unmatched:
            action = lane.actions.popleft()
            if isinstance(action, Exchange):
                post(rank, action)
                continue
            if needs(action, num_virtual_stages) not in lane.has:
                raise BrokenSchedule(f"Rank {rank} runs {action} before its input arrives.")
            lane.timeline.append((lane.clock, action))
            lane.clock += costs[action.step]
            lane.has.add(gives(action, num_virtual_stages))
    if stuck := [rank for rank, lane in enumerate(lanes) if lane.actions or lane.unmatched]:
        raise BrokenSchedule(f"Deadlock: ranks {stuck} wait for each other.")
    return lanes


def idle_time(lanes: list[Lane]) -> int:
    """How long each rank waits in a step."""
    return max(lane.clock for lane in lanes) - sum(_DURATIONS[compute.step] for _, compute in lanes[0].timeline)


def draw(lanes: list[Lane]) -> str:
    """One row a rank and one cell a unit of time. Lower case marks a rank's second virtual stage."""
    rows = []
    for rank, lane in enumerate(lanes):
        cells = ["··"] * max(other.clock for other in lanes)
        for start, (step, virtual_stage, microbatch) in lane.timeline:
            label = f"{step if virtual_stage < len(lanes) else step.lower()}{microbatch}"
            cells[start : start + _DURATIONS[step]] = [label, "--"][: _DURATIONS[step]]
        rows.append(f"{rank} {''.join(cells)}")
    return "\n".join(rows)
