"""The Trainer's options around saving mean the same for a sharded model."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from colo_plugin import gather_model
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights, starting_weights, token_rows, train

JOB = Job(config=DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True))


def listing(trainer):
    trainer.accelerator.wait_for_everyone()
    return sorted(path.name for path in Path(trainer.args.output_dir).iterdir() if path.is_dir())


class BestAtStepTwo(Trainer):
    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"eval_distance": abs(self.state.global_step - 2)}


def test_best_model_is_kept_and_loaded_at_the_end(tmp_path):
    args = dict(
        max_steps=4, eval_strategy="steps", save_strategy="steps", eval_steps=1, save_steps=1, save_total_limit=1,
        load_best_model_at_end=True, metric_for_best_model="distance", greater_is_better=False, save_only_model=True,
    )  # fmt: skip
    job = replace(JOB, args=args, trainer=BestAtStepTwo, options={"eval_dataset": token_rows(2, 1)}, after=listing)
    (oracle,), want = train(job)
    ranks, got = train(job, 2, dict(zero_stage=3), tmp_path)
    assert ranks[0]["after"] == oracle["after"] == ["checkpoint-2"]
    assert not list(tmp_path.glob("checkpoint-2/colo_optimizer*"))
    assert_same_updates(starting_weights(job), got, want)
    torch.testing.assert_close(got, saved_weights(tmp_path / "checkpoint-2"), rtol=0, atol=0)


def test_second_train_call_goes_on_and_old_checkpoints_rotate():
    def train_again(trainer):
        trainer.train()
        return listing(trainer)

    job = replace(JOB, args=dict(save_strategy="steps", save_steps=1, save_total_limit=2), after=train_again)
    (_, want), (ranks, got) = train(job), train(job, 2, dict(pp_degree=2))
    assert ranks[0]["after"] == ["checkpoint-2", "checkpoint-3"]
    assert_same_updates(starting_weights(job), got, want)


def test_model_init_starts_each_train_call_afresh():
    def with_model_init(model, **given):
        return Trainer(model_init=lambda: JOB.model(), **given)

    job = replace(JOB, trainer=with_model_init, after=lambda trainer: trainer.train().global_step)
    assert_same_updates(starting_weights(JOB), train(job, 2, dict(tp_degree=2))[1], train(job)[1])


class Saver(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            model.save_pretrained(f"{args.output_dir}/from-callback", max_shard_size="20KB")
        control.should_save = state.global_step == 2 and state.is_world_process_zero


def test_callback_saves_an_ordinary_model_and_may_ask_for_a_checkpoint_on_one_rank(tmp_path):
    job = replace(JOB, options={"callbacks": [Saver()]})
    train(job, folder=tmp_path / "stock")
    train(job, 2, dict(tp_degree=2), tmp_path / "ours")
    start = starting_weights(job)
    for name in ("from-callback", "checkpoint-2"):
        ours, stock = tmp_path / "ours" / name, tmp_path / "stock" / name
        assert_same_updates(start, saved_weights(ours), saved_weights(stock))
        assert os.stat(ours).st_mode == os.stat(stock).st_mode

    def reload():
        model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours/from-callback", output_loading_info=True)
        return any(report.values()), model.lm_head.weight is model.model.embed_tokens.weight

    assert len(list(tmp_path.glob("ours/from-callback/*.safetensors"))) > 1
    assert on_ranks(1, reload) == [(False, True)]


def test_gather_model_gives_a_plain_model_that_can_train_again():
    def gather_and_train(trainer):
        model = gather_model(trainer.model)
        assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        logits = model(torch.tensor([[5, 9, 4]])).logits.detach()
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()
        return logits

    job = replace(JOB, after=gather_and_train)
    (oracle,), want = train(job)
    ranks, got = train(job, 4, dict(tp_degree=2, pp_degree=2))
    for rank in ranks:
        torch.testing.assert_close(rank["after"], oracle["after"], rtol=1e-3, atol=1e-4)
    assert_same_updates(starting_weights(job), got, want)


def test_a_file_that_a_subclass_writes_before_the_save_is_kept(tmp_path):
    class Early(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            if self.args.should_save:
                (tmp_path / "checkpoint-1").mkdir()
                (tmp_path / "checkpoint-1/rollouts.json").write_text("[1]")
                (tmp_path / "checkpoint-1/optimizer.pt").write_text("from a killed save")
            super()._save_checkpoint(*args, **kwargs)

    train(
        Job(trainer=Early, args=dict(max_steps=1, save_strategy="steps", save_steps=1)), 2, dict(zero_stage=3), tmp_path
    )
    assert (tmp_path / "checkpoint-1/rollouts.json").read_text() == "[1]"
    assert not (tmp_path / "checkpoint-1/optimizer.pt").exists()
