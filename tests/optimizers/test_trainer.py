"""The Trainer's own choices of optimizer, beside the stock Trainer."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import schedulefree  # noqa: F401  (imported once, before any fork)
import torch
from transformers import Trainer

from tests.optimizers.kinds import PerParameter, adam_8bit
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_same_updates, saved_weights, train
from tests.zero.jobs import predictions

# The embeddings and the MLP's matrices are large enough for 8-bit state.
WIDE = DECODER | dict(num_hidden_layers=2, hidden_size=64, intermediate_size=136)
EVERY_STEP = dict(save_strategy="steps", save_steps=1)
EIGHT_BIT = Oracle(Job(config=WIDE, args=dict(optim="paged_adamw_8bit")))
VERSION_1 = Path(__file__).parent / "version-1-8bit"


def with_adam_8bit(model, **options):
    return Trainer(model, optimizers=(adam_8bit(model.parameters()), None), **options)


def with_unknown_optimizer(model, **options):
    return Trainer(model, optimizers=(PerParameter(model.parameters()), None), **options)


UNKNOWN = Oracle(Job(config=WIDE, args=dict(max_steps=1), trainer=with_unknown_optimizer))
SLICED_IN_VERSION_1 = Job(
    config=DECODER | dict(num_hidden_layers=1, hidden_size=16, intermediate_size=44, tie_word_embeddings=True),
    args=EVERY_STEP | dict(max_steps=2, lr_scheduler_type="constant"),
    trainer=with_adam_8bit,
)


def test_8_bit_adam_keeps_32_bit_state_for_embeddings_where_nothing_is_split():
    def dtypes(trainer):
        weights = (trainer.model.model.embed_tokens.weight, trainer.model.lm_head.weight)
        return [trainer.optimizer.state[weight]["state1"].dtype for weight in weights]

    (result,), got = train(replace(EIGHT_BIT.job, after=dtypes), 1, {})
    assert result["after"] == [torch.float32, torch.uint8]
    _, want, start = EIGHT_BIT.run
    assert_same_updates(start, got, want)


def test_8_bit_adam_resumes_from_the_stock_trainer_on_a_small_device(tmp_path):
    train(replace(EIGHT_BIT.job, args=EIGHT_BIT.job.args | EVERY_STEP), folder=tmp_path)
    layout = dict(zero_stage=3, placement="auto", device_memory=900_000)
    _, got = train(EIGHT_BIT.job, 2, layout, resume=str(tmp_path / "checkpoint-1"))
    _, want, start = EIGHT_BIT.run
    assert_same_updates(start, got, want)


def test_an_fp16_overflow_skips_the_owners_step():
    def overflow_once(model):
        factors = iter([torch.inf])
        model.model.norm.weight.register_hook(lambda grad: grad * next(factors, 1))
        return model.half()

    job = Job(config=WIDE, args=dict(optim="adafactor"), edit=overflow_once)
    job.after = lambda trainer: {state["step"] for state in trainer.optimizer.state.values() if state}
    ranks, weights = train(job, 2, dict(tp_degree=2))
    (steps,) = ranks[0]["after"]
    assert 0 < steps < 3 and ranks[1]["after"] == {steps}
    assert all(weight.isfinite().all() for weight in weights.values())


def test_a_schedule_free_run_that_was_saved_after_an_evaluation_resumes(tmp_path):
    args = dict(optim="schedule_free_adamw", lr_scheduler_type="constant", eval_strategy="steps", eval_steps=1)
    job = Job(config=WIDE, args=args | EVERY_STEP, after=predictions)
    job.options = dict(eval_dataset=job.rows[:2])
    _, want, start = Oracle(job).run
    train(job, 1, dict(placement="cpu"), tmp_path)
    _, got = train(job, 2, dict(zero_stage=1), resume=str(tmp_path / "checkpoint-2"))
    assert_same_updates(start, got, want)


@pytest.mark.parametrize("layout", [(1, {}), (2, dict(tp_degree=2))], ids=["one", "tp"])
def test_8_bit_state_that_version_1_quantized_by_slice_still_resumes(layout, tmp_path):
    """Release 0.1.0 wrote it, at ZeRO stage 3 on two ranks, and took the last step too."""
    shutil.copytree(VERSION_1, tmp_path / "run")
    _, got = train(SLICED_IN_VERSION_1, *layout, resume=str(tmp_path / "run/checkpoint-1"))
    start, want = (saved_weights(VERSION_1 / name) for name in ("checkpoint-1", "final"))
    assert_same_updates(start, got, want, tolerance=0.02)  # the state is rounded once more, in other blocks


@pytest.mark.parametrize("setting", [dict(zero_shard_degree=2), dict(sequence_parallel=True)], ids=str)
def test_the_planner_tries_an_unknown_optimizer_if_a_setting_needs_split_weights(setting):
    UNKNOWN.check(2, tp_degree=None, **setting)
