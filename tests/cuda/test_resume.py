"""A run that is saved and resumed on GPUs ends where the uninterrupted one does."""

from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from tests.cuda.gpus import require_gpus
from tests.cuda.jobs import FP32_SLACK, PLAIN, SHALLOW, GpuJob
from tests.training import assert_same_updates, starting_weights, train

pytestmark = pytest.mark.cuda

EVERY_STEP = dict(save_strategy="steps", save_steps=1)
STOCK = (1, None)
ONE_GPU = (1, {})
OFFLOADED = (1, dict(placement="cpu"))
TP = (2, dict(tp_degree=2))
PP = (2, dict(pp_degree=2))
ZERO3 = (2, dict(zero_stage=3))


class TakeOneStep(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        # A run that started afresh would otherwise end at the right weights too.
        assert state.global_step == self.step
        control.should_training_stop = True


def resume_at_every_step(job, folder, layouts):
    for step, layout in enumerate(layouts, 1):
        leg = replace(job, args=job.args | EVERY_STEP, options=dict(callbacks=[TakeOneStep(step)]))
        ranks, weights = train(leg, *layout, folder, resume=step > 1)
    return ranks, weights


@pytest.mark.parametrize("layouts", [[STOCK, OFFLOADED, ONE_GPU], [TP, ZERO3, PP]], ids=["one-gpu", "two-gpus"])
def test_a_run_resumes_on_another_layout(layouts, tmp_path):
    require_gpus(max(num_ranks for num_ranks, _ in layouts))
    result, want, start = PLAIN.run
    ranks, got = resume_at_every_step(PLAIN.job, tmp_path, layouts)
    for rank in ranks:
        torch.testing.assert_close(rank, result, rtol=2e-4 * FP32_SLACK, atol=2e-5 * FP32_SLACK)
    assert_same_updates(start, got, want, 2e-3 * FP32_SLACK)


def test_dropout_goes_on_from_each_gpus_saved_random_state(tmp_path):
    job = GpuJob(config=SHALLOW | dict(attention_dropout=0.5), args=EVERY_STEP | dict(max_steps=2))
    _, want = train(job, *ZERO3, tmp_path)
    last_step = replace(job, options=dict(callbacks=[TakeOneStep(2)]))
    _, got = train(last_step, *ZERO3, resume=str(tmp_path / "checkpoint-1"))
    assert_same_updates(starting_weights(job), got, want)
