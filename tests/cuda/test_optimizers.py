"""Optimizers that take whole weights, on GPUs."""

from importlib.util import find_spec

import pytest
from transformers import Trainer

from colo_plugin.engine.muon import MuonWithAdamW
from tests.cuda.gpus import virtual_gpu
from tests.cuda.jobs import FP32_SLACK, SHALLOW, GpuJob, check
from tests.cuda.test_resume import OFFLOADED, ONE_GPU, resume_at_every_step
from tests.oracle import Oracle
from tests.training import assert_same_updates

pytestmark = pytest.mark.cuda


def with_muon(model, **options):
    return Trainer(model, optimizers=(MuonWithAdamW(model, 0.01, eps=0.01), None), **options)


def test_adafactor_steps_whole_weights_that_two_gpus_share():
    check(Oracle(GpuJob(args=dict(optim="adafactor", learning_rate=1e-3, max_steps=2))), 2, zero_stage=3)


def test_muon_steps_offloaded_weights_on_the_gpu():
    # It computes in bfloat16, where the last bit of a gradient can change a rounding.
    check(Oracle(GpuJob(trainer=with_muon, args=dict(max_steps=2))), 1, slack=50, placement="cpu")


@pytest.mark.skipif(bool(virtual_gpu) or not find_spec("bitsandbytes"), reason="needs bitsandbytes on a real GPU")
@pytest.mark.parametrize("optim", ["adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"])
def test_bitsandbytes_trains_and_resumes_with_and_without_offloading(optim, tmp_path):
    # State is paged from 100,000 elements on.
    oracle = Oracle(GpuJob(config=SHALLOW | dict(hidden_size=256, intermediate_size=512), args=dict(optim=optim)))
    check(oracle, 1)
    check(oracle, 1, placement="cpu")
    _, want, start = oracle.run
    _, got = resume_at_every_step(oracle.job, tmp_path, [OFFLOADED, ONE_GPU, OFFLOADED])
    assert_same_updates(start, got, want, 2e-3 * FP32_SLACK)
