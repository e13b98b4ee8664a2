"""Ranks are threads here, so that many random jobs take a moment."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from colo_plugin.zero.lockstep import Action, Collective, Lockstep, Remaining, Status

NUM_RANKS, NUM_LAYERS = 3, 6
FORWARD, BACKWARD, INFERENCE = 1, 2, 3


class Table:
    def __init__(self):
        self.values = [None] * NUM_RANKS
        self.barrier = threading.Barrier(NUM_RANKS, timeout=20)


class Rank:
    size = NUM_RANKS

    def __init__(self, index, table):
        self.index, self.table = index, table
        self.started = []  # collectives and agreements
        self.lockstep = Lockstep(self)
        actions = (Action.GATHER, Action.REDUCE)
        self.lockstep.add(Collective(action, layer) for action in actions for layer in range(NUM_LAYERS))

    def all_reduce_max(self, values, about):
        self.started.append(about)
        self.table.values[self.index] = values
        self.table.barrier.wait()
        agreed = [max(column) for column in zip(*self.table.values, strict=True)]
        self.table.barrier.wait()
        return agreed

    def request(self, wanted, status):
        started = []
        for turn in self.lockstep.turns(wanted, status):
            started += turn.collectives
            self.started += turn.collectives
        assert set(wanted) <= set(started)
        return turn.status

    def run_pass(self, kind, needs):
        status = Status(kind=kind, has_graph=kind == FORWARD)
        for collective in needs:
            self.request([collective], status)
        remaining = Remaining.NOTHING if kind == BACKWARD else Remaining.BACKWARD
        while self.request([], status._replace(remaining=remaining)).remaining > remaining:
            pass

    def step(self, layers, extra_passes=0):
        """Returns what it started."""
        first = len(self.started)
        gathers = [Collective(Action.GATHER, layer) for layer in layers]
        for _ in range(extra_passes):
            self.run_pass(INFERENCE, gathers)
        self.run_pass(FORWARD, gathers)
        backward = [(gather, gather._replace(action=Action.REDUCE)) for gather in reversed(gathers)]
        self.run_pass(BACKWARD, [collective for pair in backward for collective in pair])
        return self.started[first:]


def run(job):
    table = Table()
    with ThreadPoolExecutor(NUM_RANKS) as pool:
        first, *others = pool.map(lambda index: job(Rank(index, table)), range(NUM_RANKS))
    assert all(other == first for other in others), "the ranks started different collectives"
    return first


def num_agreements(started):
    return sum(isinstance(each, str) for each in started)


def test_a_pass_that_repeats_takes_no_agreement_for_each_layer():
    first, *later = run(lambda rank: [rank.step(range(NUM_LAYERS)) for _ in range(4)])
    assert num_agreements(first) > 3 * NUM_LAYERS
    assert [num_agreements(step) for step in later] == [3, 3, 3]
    assert {len(step) - 3 for step in later} == {3 * NUM_LAYERS}


def test_a_rank_may_skip_recorded_layers_without_an_agreement():
    def job(rank):
        rank.step(range(NUM_LAYERS))
        return rank.step([0, 2, 5] if rank.index else range(NUM_LAYERS))

    assert num_agreements(run(job)) == 3


def test_a_layer_that_no_rank_runs_any_more_is_no_longer_gathered():
    steps = run(lambda rank: [rank.step(layers) for layers in ([0, 1, 2], [0, 2], [0, 2])])
    assert [Collective(Action.GATHER, 1) in step for step in steps] == [True, True, False]


@pytest.mark.parametrize("seed", range(12))
def test_all_ranks_start_the_same_collectives_whatever_each_one_needs(seed):
    def job(rank):
        draw = random.Random(seed * NUM_RANKS + rank.index)
        for _ in range(12):
            layers = list(range(NUM_LAYERS))
            if draw.random() < seed / 12:
                layers = draw.choices(layers, k=draw.randrange(NUM_LAYERS + 2))
            rank.step(layers, extra_passes=draw.choice([0, 0, 0, seed % 3]))
        return rank.started

    assert len(set(run(job))) == 2 * NUM_LAYERS + 1
