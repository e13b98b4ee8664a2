"""A call that some ranks skip ends with that cause, and a slow rank is waited for."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from colo_plugin.comm import deadlock, watchdog
from colo_plugin.comm.connections import connections, world_group
from colo_plugin.comm.deadlock import SAMPLES_TO_GIVE_UP, Standstill, is_deadlock
from colo_plugin.comm.group import CommunicationError
from tests.ranks import RanksFailed, on_connected_ranks

each_transport = pytest.mark.parametrize("has_window", [True, False], ids=["window", "gloo"])


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(deadlock, "SAMPLE_SECONDS", 0.02)


def open_world(has_window):
    world = world_group(torch.device("cpu"), timedelta(seconds=60))
    if not has_window:
        world.channel.window = None
    return world


@each_transport
def test_a_call_never_pairs_with_another(has_window):
    def job():
        world = open_world(has_window)
        for other in (
            lambda: world.any(False, "the next step"),
            lambda: world.all_reduce_max([0] * 999, "the next step"),
            lambda: world.broadcast_object(None, "the next step"),
        ):
            peer = "a save" if world.index else "the next step"
            with pytest.raises(CommunicationError, match=f"every rank of the group, but a peer is in {peer}"):
                other() if world.index else world.require_all("a save")
        world.channel.num_started += world.index  # as NCCL leaves it, which does not wait for the peer
        with pytest.raises(CommunicationError, match="that the others left out"):
            world.require_all("a forward pass")
        return world.all_reduce_max([world.index * value for value in range(999)], "a long list")

    assert on_connected_ranks(2, job) == [list(range(999))] * 2


@each_transport
def test_slow_rank_is_waited_for_but_not_one_in_the_scripts_barrier(has_window):
    def job():
        world = open_world(has_window)
        if world.index == 2:
            time.sleep(40 * deadlock.SAMPLE_SECONDS)
        world.require_all("a save")
        if world.index == 0:
            cause = r"every rank.*\[0\] wait in a save; ranks \[1, 2\] wait in torch.distributed.barrier"
            with pytest.raises(CommunicationError, match=cause):
                world.require_all("a save")
        dist.barrier()

    on_connected_ranks(3, job)


def test_job_ends_even_if_no_rank_waits_where_it_could_raise(capfd):
    def job():
        world = open_world(has_window=False)
        dist.barrier() if world.index else world.all_reduce(torch.ones(1)).wait()

    with pytest.raises(RanksFailed):
        on_connected_ranks(2, job)
    assert "needs every rank, but ranks [0] wait in a collective that a peer has not started" in capfd.readouterr().err


def test_rank_that_has_started_a_collective_alone_counts_as_waiting():
    waiting = Standstill([1], "a save", 0, {"world": 3})
    later = waiting._replace(num_samples=SAMPLES_TO_GIVE_UP)
    busy, ahead = Standstill([1], "", 0, {"world": 3}), Standstill([1], "", 0, {"world": 4})
    assert is_deadlock([waiting, ahead], [later, ahead])
    assert not is_deadlock([waiting, ahead], [waiting, ahead])
    assert not is_deadlock([waiting, busy], [later, busy])


def test_watchdog_leaves_no_listener_behind_when_a_peer_is_late(monkeypatch):

    def job():
        with connections().watchdog.watching():
            time.sleep(dist.get_rank() * 2 * watchdog.GRACE_SECONDS)
        return [thread.name for thread in threading.enumerate() if thread.name == "colo-watchdog"]

    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.4)
    assert on_connected_ranks(2, job) == [[], []]
