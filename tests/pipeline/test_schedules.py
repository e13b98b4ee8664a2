import itertools
import random
from collections import deque
from pathlib import Path

import pytest

from colo_plugin.config import SCHEDULES, Settings
from colo_plugin.pipeline.schedule import (
    EQUAL_COSTS,
    Compute,
    Exchange,
    Message,
    Step,
    build_schedule,
    idle_share,
    orders_of,
    start_times,
)
from colo_plugin.pipeline.simulator import BrokenSchedule, Lane, draw, idle_time, simulate

ACTIVATION, GRADIENT = Message(0, 1, 0), Message(1, 0, 0)


def sizes(seed):
    draws = random.Random(seed)
    small = [(stages, microbatches) for stages in range(2, 7) for microbatches in range(1, 14)]
    return [*small, *((draws.randint(2, 64), draws.randint(1, 256)) for _ in range(4)), (64, 1), (64, 256)]


def most_held(order):
    """The most activations, each of one virtual stage and microbatch, that a rank holds at once."""
    return max(itertools.accumulate({"F": 1, "I": 0}.get(compute.step, -1) for compute in order))


def activation_bound(name, rank, num_stages, num_microbatches):
    return {
        "gpipe": num_microbatches,
        "1f1b": num_stages - rank,
        "zero-bubble": num_stages,
        "interleaved": 3 * num_stages - 2 * rank - 1,  # of parts half the size
    }[name]


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_do_all_the_work_once_without_deadlock_within_their_activation_bound(name):
    draws = random.Random(0)
    steps = "FIW" if name == "zero-bubble" else "FB"
    for num_stages, num_microbatches in sizes(name):
        costs = {step: draws.randint(1, 9) for step in Step}
        for rank, lane in enumerate(simulate(build_schedule(name, num_stages, num_microbatches), costs)):
            order, done = [compute for _, compute in lane.timeline], {}
            for step, part, microbatch in order:
                done[part, microbatch] = done.get((part, microbatch), "") + step
            parts = (rank, rank + num_stages) if name == "interleaved" else (rank,)
            assert done == {(part, microbatch): steps for part in parts for microbatch in range(num_microbatches)}
            assert most_held(order) <= activation_bound(name, rank, num_stages, num_microbatches)
    build_schedule.cache_clear()


def test_zero_bubble_idles_a_third_as_long_as_1f1b():
    shares = {name: idle_share(name, 8, 32) for name in SCHEDULES}
    idle = {name: round(3 * 32 * share / (1 - share)) for name, share in shares.items()}
    assert idle["1f1b"] == idle["gpipe"] == 3 * idle["zero-bubble"] == 21


def test_blocking_sends_add_no_idle_time_to_1f1b():
    assert idle_time(simulate(build_schedule("1f1b", 8, 32))) == 21


def test_in_a_full_zero_bubble_pipeline_each_receive_can_start_before_other_work():
    for actions in build_schedule("zero-bubble", 4, 16):
        for before, action in itertools.pairwise(actions):
            if isinstance(action, Exchange) and any(4 <= message.microbatch < 12 for message in action.receives):
                assert isinstance(before, Compute) and not action.sends


def test_the_default_holds_no_more_activations_than_1f1b():
    def peak(name):
        return max(most_held([c for _, c in lane.timeline]) for lane in simulate(build_schedule(name, 8, 32)))

    assert peak(Settings(pp_degree=8).pick_schedule(recomputes=False)) == peak("1f1b") == 8


def send(*messages):
    return Exchange(messages, ())


def receive(*messages):
    return Exchange((), messages)


def forward(part, microbatch=0):
    return Compute(Step.FORWARD, part, microbatch)


def backward(part):
    return Compute(Step.BACKWARD, part, 0)


SECOND = Message(0, 1, 1)
FIRST_STAGE = [forward(0), send(ACTIVATION), forward(0, 1)]
LAST_STAGE = [receive(ACTIVATION), forward(1), backward(1)]
BROKEN = {
    "Deadlock": [[*FIRST_STAGE, send(SECOND), receive(GRADIENT)], [*LAST_STAGE, send(GRADIENT), receive(SECOND)]],
    "would be matched": [[*FIRST_STAGE, send(SECOND)], [receive(SECOND), receive(ACTIVATION), forward(1)]],
    "before it exists": [[send(ACTIVATION), forward(0)], LAST_STAGE],
    "before its input arrives": [FIRST_STAGE, [forward(1), receive(ACTIVATION)]],
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_simulator_detects_broken_lists(fault):
    with pytest.raises(BrokenSchedule, match=fault):
        simulate(BROKEN[fault])


def test_opposite_sends_pass_once_they_are_grouped_with_their_receives():
    simulate([[*FIRST_STAGE, Exchange((SECOND,), (GRADIENT,))], [*LAST_STAGE, Exchange((GRADIENT,), (SECOND,))]])


@pytest.mark.parametrize("name", SCHEDULES)
def test_losing_any_transfer_is_detected(name):
    schedule = build_schedule(name, 3, 4)
    for rank, actions in enumerate(schedule):
        for index in (index for index, action in enumerate(actions) if isinstance(action, Exchange)):
            with pytest.raises(BrokenSchedule):
                simulate([*schedule[:rank], actions[:index] + actions[index + 1 :], *schedule[rank + 1 :]])


def with_instant_transfers(orders):
    timelines = [list(zip(*pair, strict=True)) for pair in zip(start_times(orders, EQUAL_COSTS), orders, strict=True)]
    ends = [start + EQUAL_COSTS.of(last.step) for *_, (start, last) in timelines]
    return [Lane(deque(), end, timeline=timeline) for end, timeline in zip(ends, timelines, strict=True)]


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_manual_shows_the_real_lists(name):
    page = (Path(__file__).parents[2] / "docs/pipeline.md").read_text()
    assert f"### `{name}`\n\n```text\n{draw(with_instant_transfers(orders_of(name, 4, 8)))}\n```" in page
    shares = " | ".join(f"{idle_share(name, *size):.1%}" for size in [(4, 8), (8, 32)])
    assert f"| `{name}` | {shares} |" in page
