"""GRPO on GPUs, where sampling draws from the device's generator and generation keeps weights in its memory."""

import pytest

from tests.cuda.gpus import on_gpus, require_gpus
from tests.cuda.jobs import FP32_SLACK
from tests.online_rl import Case, check

pytestmark = pytest.mark.cuda
ARGS = dict(use_cpu=False, max_completion_length=3, per_device_train_batch_size=4, gradient_accumulation_steps=1)
CASES = (Case(args=ARGS | dict(sync_ref_model=True, ref_model_sync_steps=1)),)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        pytest.param(1, dict(placement="cpu"), id="offloaded"),
        pytest.param(2, dict(tp_degree=2), id="tp", marks=pytest.mark.slow),
        pytest.param(2, dict(zero_stage=3), id="zero3", marks=pytest.mark.slow),
    ],
)
def test_grpo_samples_and_learns_as_the_stock_trainer_does(num_ranks, plugin):
    require_gpus(num_ranks)
    check(CASES, num_ranks, plugin, FP32_SLACK, launch=on_gpus)
