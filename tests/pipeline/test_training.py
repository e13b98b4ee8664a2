"""Pipelines under the Trainer, against the stock Trainer in one process. Every microbatch has its own shape."""

import json
import logging
from dataclasses import replace
from logging.handlers import BufferingHandler

import pytest
import torch
from torch.nn import functional
from transformers import EarlyStoppingCallback, GradientCheckpointingLayer, Trainer, TrainerCallback

from colo_plugin.config import SCHEDULES
from tests.oracle import Oracle
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, token_rows, train

TIED = DECODER | dict(tie_word_embeddings=True, num_hidden_layers=6)
EXPERTS = DECODER | dict(num_local_experts=4, num_experts_per_tok=1, output_router_logits=True)
EVAL_ROWS = token_rows(7, seed=1)


def evaluate_and_predict(trainer):
    prediction = trainer.predict(EVAL_ROWS)
    return trainer.evaluate(EVAL_ROWS)["eval_loss"], prediction.predictions, prediction.label_ids


def rows_with_unlabelled_microbatches():
    rows = token_rows(24)
    return [row | {"labels": [-100] * len(row["labels"])} if index % 3 else row for index, row in enumerate(rows)]


# An epoch has steps of four, four and one microbatch, so some have fewer than there are stages.
RAGGED = Oracle(Job(config=TIED, rows=token_rows(17), args=dict(max_steps=4), after=evaluate_and_predict))
EVEN = Oracle(Job(config=TIED, rows=rows_with_unlabelled_microbatches(), after=lambda t: evaluate_and_predict(t)[1:]))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_trains_evaluates_and_predicts_like_one_process(schedule):
    RAGGED.check(3, pp_degree=3, schedule=schedule)


@pytest.mark.parametrize(
    "plugin",
    [
        dict(zero_stage=1, schedule="interleaved"),
        dict(zero_stage=2, schedule="zero-bubble"),
        dict(tp_degree=2, pp_cuts=[1]),
    ],
    ids=["zero1", "zero2", "tp"],
)
def test_stages_combine_with_other_axes_and_unlabelled_microbatches_add_nothing(plugin):
    EVEN.check(4, pp_degree=2, **plugin)


def test_a_rank_holds_only_its_stage_and_the_report_has_each_stage(tmp_path):
    def held(trainer):
        parameters = trainer.model.named_parameters(remove_duplicate=False)
        return {name: p.detach().clone() for name, p in parameters if p.untyped_storage().nbytes()}

    (first, last), _ = train(Job(config=TIED, after=held), 2, dict(pp_degree=2, pp_cuts=[2]), tmp_path)
    first, last = first["after"], last["after"]
    assert {name.split(".")[2] for name in first if ".layers." in name} == set("01")
    assert {name.split(".")[2] for name in last if ".layers." in name} == set("2345")
    assert torch.equal(first["model.embed_tokens.weight"], last["lm_head.weight"])
    ranks = json.loads((tmp_path / "colo_memory.json").read_text())["ranks"]
    assert len(ranks) == 2 and all(rank["peak_device_bytes"] > 0 for rank in ranks)


class Distilling(Trainer):
    """Passes through the model twice, and reads logits and an early stage's hidden state."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        short = model(input_ids=inputs["input_ids"][:, :4]).logits
        assert short.isfinite().all()
        return (
            outputs.loss + functional.mse_loss(short, outputs.logits[:, 1:5]) + outputs.hidden_states[1].pow(2).mean()
        )


class FreezeForOneStep(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        for module in (model.model.embed_tokens, model.model.layers[:2]):
            module.requires_grad_(state.global_step != 1)


def with_unused_layer(model):
    model.spare = torch.nn.Linear(4, 4)
    return model


def classified(rows):
    return [row | {"labels": row["input_ids"][0] % 2} for row in rows]


SAME_SHAPES = token_rows(24, lengths=(8, 9))
JOBS = {
    "label smoothing": Job(args=dict(label_smoothing_factor=0.1), edit=with_unused_layer),
    "own compute_loss": Job(trainer=Distilling),
    "router loss and unused experts": Job("mixtral", EXPERTS | dict(router_aux_loss_coef=0.1)),
    "classifier": Job(auto_class="AutoModelForSequenceClassification", rows=classified(token_rows(24))),
    "a stage frozen for a step": Job(rows=SAME_SHAPES, options=dict(callbacks=[FreezeForOneStep()])),
    "recomputation": Job(args=dict(gradient_checkpointing=True)),
}


@pytest.mark.parametrize("name", JOBS)
def test_trainer_features_behave_as_on_one_process(name):
    Oracle(JOBS[name]).check(2, pp_degree=2, pp_cuts=[2])


def test_bf16_stays_close_to_one_process():
    Oracle(Job(args=dict(bf16=True))).check(2, slack=100, pp_degree=2)


def test_early_stopping_stops_every_stage_and_loads_the_best_model():
    every_step = dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, max_steps=9)
    job = Job(
        args=every_step | dict(load_best_model_at_end=True, metric_for_best_model="loss"),
        options=dict(eval_dataset=EVAL_ROWS, callbacks=[EarlyStoppingCallback(2, early_stopping_threshold=10.0)]),
        after=lambda trainer: (trainer.state.global_step, trainer.state.best_metric),
    )
    oracle = Oracle(job)
    oracle.check(2, pp_degree=2)
    assert oracle.run[0]["after"][0] == 3


def test_recomputation_replays_dropout_whatever_the_schedule():
    job = Job("gpt2", dict(n_embd=32, n_layer=4, n_head=4, resid_pdrop=0.3, attn_pdrop=0.3))
    _, want = train(job, 2, dict(pp_degree=2, schedule="gpipe"))
    _, got = train(replace(job, args=dict(gradient_checkpointing=True)), 2, dict(pp_degree=2, schedule="zero-bubble"))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("num_microbatches", "share"), [(1, "40%"), (8, None)])
def test_too_few_microbatches_get_a_warning_with_the_idle_share_and_the_fix(tmp_path, num_microbatches, share):
    def run():
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        job = Job(args=dict(gradient_accumulation_steps=num_microbatches, max_steps=1))
        job.make_trainer(tmp_path, 2, dict(pp_degree=2)).train()
        return [record.getMessage() for record in log.buffer if "idle" in record.getMessage()]

    first, last = on_ranks(2, run)
    assert not last and len(first) == bool(share)
    assert all(share in warning and "gradient_accumulation_steps" in warning for warning in first)


def test_too_many_stages_are_refused_on_every_rank():
    job = Job(config=DECODER | dict(num_hidden_layers=2))
    assert_fails_everywhere(job, 3, "the model has 2", "pp_degree=2", pp_degree=3)


def test_a_layer_that_reads_another_stages_weight_is_refused_on_every_rank():
    def share_by_stealth(model):
        first, last = model.model.layers[0], model.model.layers[-1]
        last.mlp.register_forward_hook(lambda _, args, output: output * first.input_layernorm.weight)
        return model

    assert_fails_everywhere(Job(edit=share_by_stealth), 2, "cannot be cut", "zero_stage=3", pp_degree=2)


def test_stages_that_draw_different_tokens_stop_before_the_update():
    class Masking(Trainer):
        def compute_loss(self, model, inputs, **options):
            inputs["input_ids"] = inputs["input_ids"].roll(torch.distributed.get_rank())
            return super().compute_loss(model, inputs, **options)

    with pytest.raises(RanksFailed, match="different tokens") as failure:
        train(Job(trainer=Masking), 2, dict(pp_degree=2))
    assert len(failure.value.errors) == 2


def test_a_switch_that_an_early_stage_would_never_undo_is_refused():
    class Switching(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = model(**inputs).loss
            model.model.layers[0].requires_grad_(False)
            loss = loss + model(**inputs).loss
            model.model.layers[0].requires_grad_(True)
            return loss

    with pytest.raises(RanksFailed, match="finally"):
        train(Job(trainer=Switching), 2, dict(pp_degree=2))


def test_the_run_that_counts_passes_shows_the_loss_function_no_nans():
    """On a GPU, a loss that checks its input's range would end the process."""
    seen = []

    class Watching(Trainer):
        def compute_loss(self, *args, **kwargs):
            seen.append(loss := super().compute_loss(*args, **kwargs))
            return loss

    job = Job(trainer=Watching, after=lambda _: torch.stack(seen).detach())
    ranks, _ = train(job, 2, dict(pp_degree=2))
    assert all(rank["after"].isfinite().all() for rank in ranks)


def test_reentrant_recomputation_is_right_or_refused():
    job = Job(args=dict(gradient_checkpointing=True, gradient_checkpointing_kwargs=dict(use_reentrant=True)))
    if "__call__" in vars(GradientCheckpointingLayer):
        assert_fails_everywhere(job, 2, "use_reentrant=False", pp_degree=2)
    else:
        Oracle(job).check(2, pp_degree=2)


def test_a_branch_that_text_never_takes_cannot_feed_a_later_stage_in_silence():
    """As Qwen3-VL adds image features after its first layers."""

    def edit(model):
        def add_features(layer, args, output):
            return output + model.model.visual(torch.ones(1)) if "labels" in seen else output

        seen = {}
        model.model.visual = torch.nn.Linear(1, 48)
        model.register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True)
        model.model.layers[1].register_forward_hook(add_features)
        return model

    with pytest.raises(RanksFailed, match=r"another stage's weights\. Use tp_degree"):
        train(Job(edit=edit), 2, dict(pp_degree=2, pp_cuts=[2]))
