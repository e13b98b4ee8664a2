"""Jobs on real GPUs, each compared with the stock Trainer on the CPU. A case skips if there are too few GPUs."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch

from colo_plugin.memory import StatefulTensor, TensorState
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.zero.jobs import DEEP, branching_job, check, growing_job, moved_in_last_step, plain_job

pytestmark = pytest.mark.cuda

# 720 MiB with gradients and Adam's state, so that a limit means something beside cuBLAS's workspaces.
LARGE = DEEP | dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=12, head_dim=128, initializer_range=0.02)
LIMIT = 300 * 2**20
LAYOUTS = [
    (1, {}),
    (1, dict(placement="cuda")),
    (1, dict(placement="cpu")),
    *((2, dict(zero_stage=stage)) for stage in range(4)),
    (2, dict(zero_stage=2, placement="cpu")),
    (2, dict(zero_stage=3, placement="cpu")),
    (2, dict(tp_degree=2)),
    *((2, dict(pp_degree=2, schedule=name)) for name in ("gpipe", "1f1b", "interleaved")),
    (4, dict(tp_degree=2, zero_stage=3)),
    (8, dict(tp_degree=2, pp_degree=2, zero_stage=1)),
]


@cache
def oracle_of(make_job, is_large=False):
    return Oracle(make_job(LARGE if is_large else DEEP))


@pytest.fixture
def check_on_gpus(tmp_path, monkeypatch):
    def run(oracle, num_ranks, **plugin):
        if torch.cuda.device_count() < num_ranks:
            pytest.skip(f"needs {num_ranks} GPUs")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(num_ranks))))
        job = replace(oracle.job, args=oracle.job.args | dict(use_cpu=False))
        with monkeypatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible.split(",")[:num_ranks]))
            ranks = check(oracle, tmp_path, num_ranks, job, slack=5.0, **plugin)
        assert {rank["device_kind"] for rank in ranks} == {"cuda"}
        return ranks

    return run


@pytest.mark.parametrize(("num_ranks", "plugin"), LAYOUTS, ids=str)
def test_each_layout_trains_like_stock(num_ranks, plugin, check_on_gpus):
    check_on_gpus(oracle_of(plain_job), num_ranks, **plugin)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_layers_that_a_rank_skips_cause_no_hang(stage, check_on_gpus):
    check_on_gpus(oracle_of(branching_job), 2, zero_stage=stage)


@pytest.mark.parametrize("num_ranks", [1, 2])
@pytest.mark.parametrize("make_job", [plain_job, branching_job, growing_job])
def test_auto_stays_within_the_limit(make_job, num_ranks, check_on_gpus):
    plugin = dict(zero_stage=3, placement="auto", device_memory=LIMIT)
    for rank in check_on_gpus(oracle_of(make_job, is_large=True), num_ranks, **plugin):
        assert rank["peak_device_bytes"] <= LIMIT and moved_in_last_step(rank)


def test_auto_moves_nothing_when_all_fits(check_on_gpus):
    assert not moved_in_last_step(check_on_gpus(oracle_of(plain_job), 1, placement="auto")[0])


def test_copies_are_pinned_and_ordered_after_queued_kernels():
    def run():
        tensor = StatefulTensor(torch.zeros(2**26, device="cuda"))
        for _ in range(3):
            tensor.trans_state(TensorState.COMPUTE)
            for _ in range(50):
                tensor.payload.add_(1)
            tensor.trans_state(TensorState.HOLD)
            tensor.evict()
        return tensor.payload.is_pinned(), tensor.payload.unique().tolist(), torch.cuda.memory_allocated()

    assert on_ranks(1, run) == [(True, [150], 0)]
