from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.oracle import Oracle
from tests.training import GLOBAL_BATCH, Job, assert_fails_everywhere, token_rows, train
from tests.zero.jobs import (
    DEEP,
    IN_ORDER,
    RECOMPUTE,
    branching_job,
    check,
    growing_job,
    moved_in_last_step,
    plain_job,
)

PLAIN, BRANCHING, GROWING = Oracle(plain_job()), Oracle(branching_job()), Oracle(growing_job())


def auto(capacity, **layout):
    return dict(placement="auto", device_memory=capacity, **layout)


def test_auto_moves_less_as_the_device_grows_and_nothing_once_all_fits(tmp_path):
    """The emulated device raises on the first byte too many, in `predict` and `save_model` too."""
    (on_cpu,) = check(PLAIN, tmp_path, 1, placement="cpu", device_memory=600_000)
    matrices = sum(tensor.nbytes for tensor in PLAIN.run[1].values() if tensor.dim() > 1)
    # In each of 4 microbatches, every weight goes up twice and its gradient comes down once.
    assert moved_in_last_step(on_cpu) == 4 * 3 * matrices
    moved = [moved_in_last_step(check(PLAIN, tmp_path, 1, **auto(size))[0]) for size in (700_000, 1_800_000, 3_000_000)]
    assert moved_in_last_step(on_cpu) > moved[0] > moved[1] > moved[2] == 0
    assert moved[1] < moved_in_last_step(on_cpu) / 4


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_ranks_that_take_different_branches_stay_within_the_limit(stage, tmp_path):
    assert all(map(moved_in_last_step, check(BRANCHING, tmp_path, 2, **auto(550_000, zero_stage=stage))))


@pytest.mark.parametrize(("num_ranks", "capacity"), [(1, 1_000_000), (1, 2_400_000), (2, 1_300_000)])
def test_a_batch_longer_than_the_warm_up_batch_stays_within_the_limit(num_ranks, capacity, tmp_path):
    assert all(map(moved_in_last_step, check(GROWING, tmp_path, num_ranks, **auto(capacity, zero_stage=3))))


def test_a_batch_with_more_labels_stays_within_the_limit(tmp_path):
    rows = token_rows(2 * GLOBAL_BATCH, lengths=(24, 25))
    for index, row in enumerate(rows):
        row["labels"] = row["input_ids"] if index >= GLOBAL_BATCH else [-100] * 23 + row["input_ids"][23:]
    job = Job(config=DEEP | dict(vocab_size=1000), args=RECOMPUTE | IN_ORDER | dict(max_steps=2), rows=rows)
    check(Oracle(job), tmp_path, 1, **auto(1_700_000))


def test_evaluation_and_checkpoints_between_steps_stay_within_the_limit(tmp_path):
    """The optimizer's state fills the device, and must make way for longer evaluation batches."""
    lengths = [(6, 7), (6, 7), (100, 101), (100, 101)]
    job = Job(
        config=DEEP,
        args=RECOMPUTE | dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1),
        options=dict(eval_dataset=[token_rows(1, lengths=length)[0] for length in lengths]),
        after=lambda trainer: [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row],
    )
    check(Oracle(job), tmp_path, 1, **auto(2_000_000))


# Six query heads on one tp rank, and three on the other.
UNEVEN = DEEP | dict(hidden_size=72, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=4)


def test_tp_ranks_of_unequal_size_evict_gradients_together(tmp_path):
    experts = UNEVEN | dict(num_local_experts=2, num_experts_per_tok=2, intermediate_size=16)
    oracle = Oracle(Job("mixtral", experts, args=RECOMPUTE))
    assert all(map(moved_in_last_step, check(oracle, tmp_path, 2, **auto(560_000, tp_degree=2))))


@pytest.mark.parametrize("layout", [dict(tp_degree=2, zero_stage=3), dict(tp_degree=2, zero_stage=1)], ids=["3", "1"])
def test_auto_works_over_tp_and_dp_together(layout, tmp_path):
    oracle = Oracle(branching_job(UNEVEN))
    assert all(map(moved_in_last_step, check(oracle, tmp_path, 4, **auto(600_000, **layout))))


def test_auto_works_under_a_pipeline_with_a_tied_embedding(tmp_path):
    assert all(map(moved_in_last_step, check(PLAIN, tmp_path, 2, **auto(600_000, pp_degree=2))))


def test_one_rank_may_run_the_model_alone_between_steps_below_stage_3(tmp_path):
    def look_on_the_first_rank(trainer):
        if trainer.is_world_process_zero():
            with torch.no_grad():
                trainer.model.eval()(input_ids=torch.tensor([[3, 4, 5]]))

    job = replace(plain_job(max_steps=1), after=look_on_the_first_rank)
    train(job, 2, dict(zero_stage=1, placement="auto"))


@pytest.mark.parametrize(
    ("plugin", "what"),
    [(auto(100_000), "the largest layer"), (dict(placement="cuda", device_memory=1_500_000), "optimizer state")],
    ids=["auto", "cuda"],
)
def test_a_job_that_cannot_fit_fails_before_its_first_step(plugin, what):
    phrases = ("out of device memory", f"{what} need", f"device has {plugin['device_memory']}", "zero_stage")
    assert_fails_everywhere(plain_job(), 2, *phrases, **plugin)


@pytest.mark.parametrize(("total", "what"), [(10**5, "the weights needs"), (10**6, "optimizer state needs")])
def test_host_memory_that_cannot_suffice_is_refused_on_every_rank(total, what, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total, available=total))
    assert_fails_everywhere(plain_job(), 2, what, "of host memory", zero_stage=3, placement="cpu")
