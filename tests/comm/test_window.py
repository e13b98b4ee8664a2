import os
import random
import time
from datetime import timedelta

import pytest
import torch

from colo_plugin.comm import group as group_module
from colo_plugin.comm import window
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.comm.group import MAX, CommunicationError, Group
from colo_plugin.comm.mesh import ParallelMesh
from tests.ranks import on_connected_ranks


def windowed(slot_bytes=96, timeout=30):
    group = Group.of()
    group.open_window(slot_bytes, timeout)
    return group


@pytest.mark.parametrize("num_ranks", [2, 3])
def test_random_collectives_in_flight_together_give_the_right_values(num_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(window, "SHARED_MEMORY", str(tmp_path))

    def job():
        group, choices, started = windowed(), random.Random(0), []
        assert group.channel.window
        torch.manual_seed(0)
        for _ in range(200):
            dtype = choices.choice([torch.float32, torch.bfloat16, torch.int64])
            values = torch.randint(-9, 9, (num_ranks, num_ranks, choices.choice([0, 1, 8, 24, 61]))).to(dtype)
            mine = values[group.index].clone()
            kind = choices.randrange(4)
            if kind == 0:
                started.append((group.all_reduce(mine), mine, values.sum(0)))
            elif kind == 1:
                started.append((group.all_reduce(mine, MAX), mine, values.amax(0)))
            elif kind == 2:
                started.append((group.reduce_scatter(mine.flatten()), mine[group.index], values.sum(0)[group.index]))
            else:
                started.append((group.all_gather(mine.flatten()), mine, values.diagonal().T))
            while started and choices.random() < 0.5:
                pending, got, want = started.pop(choices.randrange(len(started)))
                pending.wait()
                assert torch.equal(got, want)
        noise = torch.randn(num_ranks, 100)[group.index].clone()
        group.all_reduce(noise).wait()
        return noise

    first, *others = on_connected_ranks(num_ranks, job)
    assert all(torch.equal(first, other) for other in others)
    assert not list(tmp_path.iterdir())


def test_ranks_that_share_no_memory_use_the_backend(tmp_path):
    def job():
        if torch.distributed.get_rank():
            group_module.Path = lambda folder: tmp_path / "on another machine"
        group = windowed()
        return group.channel.window, group.all_reduce_max([group.index], "a test")

    assert on_connected_ranks(2, job) == [(None, [1])] * 2


@pytest.mark.parametrize(
    ("fault", "cause"), [("closes", "connection closed"), ("stalls", "timed out"), ("differs", "another size")]
)
def test_a_peers_fault_is_an_error_that_names_the_operation(fault, cause):
    def job():
        group = windowed(timeout=1)
        if group.index and fault == "closes":
            os.dup2(os.open(os.devnull, os.O_WRONLY), group.channel.window.outboxes[0])
        elif group.index and fault == "stalls":
            time.sleep(1.5)
        else:
            with pytest.raises(CommunicationError, match=f"an all-reduce.*{cause}"):
                group.all_reduce(torch.ones(2 + group.index)).wait()
        torch.distributed.barrier()

    on_connected_ranks(2, job)


def test_windows_stay_small_beside_the_model():
    def job():
        mesh, totals = ParallelMesh(ParallelDims(dp_shard=2), torch.device("cpu"), timedelta(seconds=30)), []
        for num_elements in (10**6, 10**5, 10**10):
            mesh.widen_windows(num_elements)
            values = torch.ones(10**5)
            mesh.batch.all_reduce(values).wait()
            assert values.eq(2).all()
            windows = {group.channel.window for group in mesh.groups.values()} - {None}
            totals.append(sum(each.slots.nbytes for each in windows))
        return totals

    for small, smaller, large in on_connected_ranks(2, job):
        assert small == smaller <= 0.04 * 4 * 10**6
        assert 2**23 <= large <= 2**23 + 2**16


def test_an_object_of_several_pieces_arrives_whole():
    value = random.Random(0).randbytes(5 * 2**20)

    def run():
        group = Group.of()
        return group.broadcast_object(None if group.index else value, "a long batch") == value

    assert on_connected_ranks(3, run) == [True] * 3
