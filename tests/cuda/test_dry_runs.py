"""The planner's estimates hold at full width. benchmarks/config_fit.py checks them at full depth."""

import os
from unittest import mock

import pytest

from tests.cuda.gpus import virtual_gpu

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not virtual_gpu, reason="the virtual GPU is not in use")]


@mock.patch.dict(os.environ)
def test_the_planner_foresees_the_peak_and_the_step_time_of_a_job_on_two_machines():
    from benchmarks.dry_run import MODELS, Job, dry_run  # it would install the virtual GPU in any process

    model = MODELS["Llama 3 8B"] | dict(num_hidden_layers=4, vocab_size=8192)
    settings = dict(tp_degree=2, pp_degree=2, zero_stage=1)
    result = dry_run(Job(settings, model, num_gpus=16, num_microbatches=4, recomputes=False))
    assert result.estimate.device_bytes == pytest.approx(result.device_bytes, rel=0.1)
    assert result.estimate.seconds == pytest.approx(result.step_seconds, rel=0.2)
