import random
from pathlib import Path

import pytest

from colo_plugin.config import SCHEDULES, Settings
from colo_plugin.pipeline.schedule import Compute, Exchange, Message, Step, build_schedule, idle_share, most_held
from colo_plugin.pipeline.simulator import BrokenSchedule, draw, idle_time, simulate

ACTIVATION, GRADIENT = Message(0, 1, 0), Message(1, 0, 0)


def sizes(seed):
    draws = random.Random(seed)
    small = [(stages, microbatches) for stages in range(2, 7) for microbatches in range(1, 14)]
    return [*small, *((draws.randint(2, 64), draws.randint(1, 256)) for _ in range(4)), (64, 1), (64, 256)]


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


def test_zero_bubble_idles_at_most_two_fifths_as_long_as_1f1b():
    idle = {name: idle_time(simulate(build_schedule(name, 8, 32))) for name in SCHEDULES}
    assert idle["1f1b"] == idle["gpipe"] == 3 * 7
    assert idle["zero-bubble"] <= 0.4 * idle["1f1b"]


def blocking_idle_share(name, *size):
    lanes = simulate(build_schedule(name, *size))
    return idle_time(lanes) / max(lane.clock for lane in lanes)


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zero-bubble"])
def test_blocking_sends_add_no_idle_time_with_one_part_a_rank(name):
    for size in [(2, 1), (4, 3), (4, 8), (8, 32)]:
        assert blocking_idle_share(name, *size) == pytest.approx(idle_share(name, *size))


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


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_manual_shows_the_real_lists(name):
    page = (Path(__file__).parents[2] / "docs/pipeline.md").read_text()
    assert f"### `{name}`\n\n```text\n{draw(simulate(build_schedule(name, 4, 8)))}\n```" in page
    shares = " | ".join(f"{idle_share(name, *size):.1%}" for size in [(4, 8), (8, 32)])
    assert f"| `{name}` | {shares} | {blocking_idle_share(name, 8, 32):.1%} |" in page
