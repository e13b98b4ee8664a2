"""Activations wait in pinned memory with no race and no wait on the host, and tiles work with autograd's own thread."""

from dataclasses import replace
from functools import partial

import pytest

from tests.activations.jobs import GROWING_ROWS, REENTRANT, SHORT_RUN, short_tiles
from tests.cuda.gpus import virtual_gpu
from tests.cuda.jobs import SHALLOW, GpuJob, check
from tests.oracle import Oracle
from tests.training import train
from tests.zero.jobs import moved_in_last_step

pytestmark = pytest.mark.cuda
slow = partial(pytest.param, marks=pytest.mark.slow)

JOB = GpuJob(config=SHALLOW | dict(num_hidden_layers=4), args=SHORT_RUN, rows=GROWING_ROWS)
ORACLE = Oracle(JOB)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        (2, dict(pp_degree=2)),
        (2, dict(cp_degree=2, zero_stage=3)),
        slow(1, dict(placement="cpu")),
        slow(2, dict(tp_degree=2, sequence_parallel=True)),
        slow(2, dict(pp_degree=2, schedule="interleaved")),
    ],
    ids=str,
)
def test_offloaded_activations_train_like_resident_ones(num_ranks, plugin):
    assert all(map(moved_in_last_step, check(ORACLE, num_ranks, offload_activations=True, **plugin)))


@pytest.mark.parametrize("args", [REENTRANT, slow({})], ids=str)
def test_tiles_with_fused_kernels(args):
    oracle = Oracle(replace(JOB, config=SHALLOW, args=SHORT_RUN | args))
    with short_tiles(16):
        check(oracle, 1, offload_activations=True, fused_kernels=True)


@pytest.mark.slow
@pytest.mark.skipif(not virtual_gpu, reason="the virtual GPU is not in use")
def test_the_host_waits_no_more_often_than_without_offloading():
    job = replace(JOB, after=lambda _: virtual_gpu.run.counts["syncs"])
    without, with_offloading = (train(job, 1, dict(offload_activations=on))[0][0]["after"] for on in (False, True))
    assert with_offloading == without
