from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from colo_plugin.comm.dims import BATCH, ParallelDims, layout_problems
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Settings
from tests.ranks import on_connected_ranks


@pytest.mark.parametrize(
    ("settings", "dims"),
    [
        (Settings(tp_degree=8, pp_degree=4), ParallelDims(pp=4, dp_replicate=32, tp=8)),
        (Settings(tp_degree=2, zero_stage=3), ParallelDims(dp_shard=512, tp=2)),
        (Settings(zero_stage=3, zero_shard_degree=8), ParallelDims(dp_replicate=128, dp_shard=8)),
    ],
)
def test_the_axes_multiply_to_the_world(settings, dims):
    assert ParallelDims.of(settings, 1024) == dims


def test_tp_and_zeros_shards_stay_inside_a_machine():
    dims = ParallelDims(pp=2, dp_replicate=4, dp_shard=4, tp=2)
    assert (dims.span("tp"), dims.span("dp_shard"), dims.span(*BATCH)) == (2, 8, 32)
    assert [dims.index(rank, *BATCH) for rank in (0, 1, 2, 8, 31, 32)] == [0, 0, 1, 4, 15, 0]


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (Settings(zero_stage=3, zero_shard_degree=4), "Choose from 1, 2, 3, 6"),
        (Settings(tp_degree=2, zero_stage=3, zero_shard_degree=2), "Choose from 1, 3"),
        (Settings(zero_stage=0, zero_shard_degree=2), "Set zero_stage 1 to 3"),
    ],
)
def test_a_shard_degree_that_cannot_work_names_the_fix(settings, fix):
    (problem,) = layout_problems(settings, 6)
    assert fix in problem


def mesh_of(**sizes):
    return ParallelMesh(ParallelDims(**sizes), torch.device("cpu"), timedelta(seconds=30))


def test_a_group_is_the_ranks_that_differ_along_its_axes():
    def job():
        mesh = mesh_of(dp_replicate=2, dp_shard=2)
        return mesh.group("dp_shard").ranks, mesh.group("dp_replicate").ranks, mesh.batch.ranks, mesh.replica.ranks

    assert on_connected_ranks(4, job)[2] == ((2, 3), (0, 2), (0, 1, 2, 3), (2,))


def test_meshes_share_their_process_groups_and_release_those_that_nobody_uses():
    def job():
        first = mesh_of(dp_shard=2, tp=2)
        counts = [dist.get_pg_count()]
        second = mesh_of(dp_shard=2, tp=2)
        counts.append(dist.get_pg_count())
        handle = first.tp.channel.device
        assert second.tp.channel.device is handle
        del first, second
        mesh_of(dp_shard=4)
        with pytest.raises((ValueError, KeyError)):
            dist.get_process_group_ranks(handle)
        return counts

    assert all(before == after for before, after in on_connected_ranks(4, job))
