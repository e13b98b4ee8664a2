"""GRPO, RLOO and distillation sample, score and learn as the stock trainers do with one process for each replica."""

import copy
import os
from dataclasses import replace

import pytest
import torch
from trl import GRPOConfig

from colo_plugin.config import Refusal, Settings
from colo_plugin.hf import generation_batch
from colo_plugin.hf.arguments import hand_over
from colo_plugin.hf.sharing import sharded_form
from tests.online_rl import Case, base_folder, check, count_sevens
from tests.ranks import on_ranks

TP = dict(tp_degree=2)


def helpers_are_sharded(trainer):
    models = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    models += getattr(trainer, "teacher_models", {}).values()
    forms = [sharded_form(model) for model in models if isinstance(model, torch.nn.Module)]
    return [bool(form) and any(param.is_sharded for param in form.params) for form in forms]


EVALUATES = dict(eval_strategy="steps", eval_steps=2, per_device_eval_batch_size=4)
SYNCS = dict(sync_ref_model=True, ref_model_sync_steps=1)
GRPO = Case(args=EVALUATES | SYNCS, has_reward_model=True, after=helpers_are_sharded)
# Two steps learn from one batch of samples, whose groups span the replicas' microbatches.
GRPO_LORA = Case(args=dict(generation_batch_size=16), lora=True)
RLOO = Case("RLOO", dict(steps_per_generation=2), after=helpers_are_sharded)
DISTILLATION = Case("Distillation", after=helpers_are_sharded)
CASES = (GRPO, GRPO_LORA, RLOO, DISTILLATION)
MORE_CASES = (
    replace(RLOO, lora=True),
    replace(DISTILLATION, lora=True),
    replace(DISTILLATION, teachers="ab"),  # a replica skips the teachers that its rows do not name
    Case(args=dict(num_iterations=2, max_steps=4, gradient_checkpointing=False)),
    Case(args=dict(cast_lm_head_to_fp32=True)),
)
LAYOUTS = {
    "tp": (2, TP),
    "zero3": (2, dict(zero_stage=3)),
    "cp": (2, dict(cp_degree=2, zero_stage=3)),
    "cpu": (1, dict(placement="cpu")),
}
MORE_LAYOUTS = {
    "zero2": (2, dict(zero_stage=2)),
    "sequence_parallel": (2, TP | dict(sequence_parallel=True)),
    "auto": (2, dict(zero_stage=3, placement="auto", device_memory=2**24)),
    "tp-zero3": (4, TP | dict(zero_stage=3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_and_metrics_equal_stock_with_sharded_reference_reward_and_teacher_models(layout):
    results, _ = check(CASES, *LAYOUTS[layout])
    assert [results[case].after[0] for case in (GRPO, RLOO, DISTILLATION)] == [[True, True], [True], [True]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", MORE_LAYOUTS)
def test_more_layouts(layout):
    check(CASES, *MORE_LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp", "zero3"])
def test_more_options(layout):
    check(MORE_CASES, *LAYOUTS[layout])


@pytest.mark.slow
def test_the_default_precision_under_zero3():
    check((Case(args=dict(bf16=True, max_steps=1)),), *LAYOUTS["zero3"], slack=50)


def test_a_replica_takes_the_rewards_of_its_first_rank():
    def unsteady(completions, log_metric, **_):
        rank = int(os.environ.get("RANK", 0))
        log_metric("judged", len(completions))
        return [reward + rank * index for index, reward in enumerate(count_sevens(completions))]

    def logged_completions(trainer):
        return list(trainer._logs["completion"])

    case = Case(reward=unsteady, after=logged_completions)
    got, want = check((case,), 2, TP)
    assert got[case].after == want[case].after * 2


@pytest.mark.slow
def test_a_resumed_run_draws_the_samples_of_an_unbroken_one(tmp_path):
    def run():
        case = Case(args=dict(save_strategy="steps", save_steps=1))
        rewards = []
        for checkpoint in (None, str(tmp_path / "checkpoint-1")):
            trainer = case.make_trainer(tmp_path, 1, TP)
            trainer.train(resume_from_checkpoint=checkpoint)
            rewards.append([row["reward"] for row in trainer.state.log_history if "reward" in row])
        return rewards

    base_folder()
    for unbroken, resumed in on_ranks(2, run):
        assert resumed == pytest.approx(unbroken)


def test_what_a_layout_cannot_do_is_refused_on_every_rank(tmp_path):
    refused = [
        (Case(), dict(pp_degree=2), "GRPOTrainer cannot run under pp_degree"),
        (RLOO, dict(pp_degree=2), "RLOOTrainer cannot run under pp_degree"),
        (DISTILLATION, dict(pp_degree=2), "DistillationTrainer cannot run under pp_degree"),
        (Case(args=dict(use_vllm=True, vllm_mode="colocate")), TP, "vllm_mode='server'"),
        (Case(args=dict(use_transformers_continuous_batching=True)), dict(zero_stage=3), "a thread of its own"),
        # Each of these divides evenly only if both ranks have a batch.
        (Case(args=dict(gradient_accumulation_steps=1)), TP, "a generation batch has 2 completions"),
        (Case(args=EVALUATES | dict(per_device_eval_batch_size=2)), TP, "an evaluation batch has 2 completions"),
    ]

    def run():
        for case, plugin, message in refused:
            with pytest.raises(Refusal, match=message):
                case.make_trainer(tmp_path, 1, plugin)

    base_folder()
    on_ranks(2, run)


def test_the_generation_batch_follows_the_layout_and_keeps_the_number_that_was_given(tmp_path, caplog):
    class Owner:
        pass

    def sizes(args, settings):
        hand_over(Owner(), [args], settings)
        return args.generation_batch_size, args.steps_per_generation

    def run():
        common = dict(output_dir=tmp_path, use_cpu=True, bf16=False, per_device_train_batch_size=4)
        by_steps = GRPOConfig(**common, steps_per_generation=2)
        by_size = GRPOConfig(**common, generation_batch_size=16)
        unnoted = copy.copy(by_size)
        del vars(unnoted)[generation_batch._RECORD]
        assert sizes(by_steps, Settings(**TP)) == (8, 2)
        assert sizes(by_size, Settings(**TP)) == (16, 4)
        assert sizes(by_steps, None) == sizes(by_size, None) == (16, 2)
        assert "generation_batch_size" not in caplog.text
        assert sizes(unnoted, Settings(**TP)) == (8, 2)
        return "generation_batch_size is now 8" in caplog.text

    assert on_ranks(2, run) == [True, False]
