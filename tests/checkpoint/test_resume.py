"""A resumed run ends where the uninterrupted one does."""

import json
import logging
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import TrainerCallback

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.optimizer_state import INDEX_NAME, MASTER, SavedState
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.optimizer_checkpoint import OptimizerCheckpoint
from colo_plugin.hf.session import MixedPrecision
from colo_plugin.tensor.layout import whole_block
from tests.ranks import on_ranks
from tests.training import (
    DECODER,
    GLOBAL_BATCH,
    Job,
    assert_same_updates,
    saved_weights,
    starting_weights,
    token_rows,
    train,
)

SMALL = DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True)
EVERY_STEP = dict(save_strategy="steps", save_steps=1, warmup_steps=2)
# Epochs are three steps long, so runs resume both inside one and between two.
JOB = Job(config=SMALL, rows=token_rows(3 * GLOBAL_BATCH), args=EVERY_STEP | dict(max_steps=6))
STOCK, TP, PP, ZERO3 = (1, None), (2, dict(tp_degree=2)), (2, dict(pp_degree=2)), (2, dict(zero_stage=3))
VERSION_1 = Path(__file__).parent / "version-1"


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def relay(job, folder, layouts):
    """Each layout takes one step, and the last finishes the run."""
    for step, layout in enumerate(layouts, 1):
        leg = replace(job, options={"callbacks": [StopAt(step)] * (step < len(layouts))})
        ranks, weights = train(leg, *layout, folder, resume=step > 1)
    return ranks, weights


def assert_relay_ends_like_stock(job, folder, layouts, tolerance=2e-3):
    (oracle,), want = train(job)
    ranks, got = relay(job, folder, layouts)
    torch.testing.assert_close(ranks[0]["loss"], oracle["loss"], rtol=tolerance / 10, atol=0)
    assert_same_updates(starting_weights(job), got, want, tolerance)


def test_run_resumes_from_stock_and_on_another_layout_at_every_step(tmp_path):
    layouts = [
        STOCK,
        (4, dict(tp_degree=2, zero_stage=1)),
        PP,
        (3, dict(tp_degree=3)),
        ZERO3,
        (1, dict(placement="cpu")),
    ]
    assert_relay_ends_like_stock(JOB, tmp_path, layouts)
    ours = {path.name for path in (tmp_path / "checkpoint-5").glob("colo_optimizer*")}
    assert ours == {"colo_optimizer.json", "colo_optimizer-00000.safetensors", "colo_optimizer-00001.safetensors"}


def test_finished_run_takes_no_further_step_when_resumed(tmp_path):
    job = Job(config=SMALL, args=EVERY_STEP | dict(max_steps=2, lr_scheduler_type="constant"))
    (_, want), (_, got) = train(job, 1, {}, tmp_path), train(job, 1, {}, tmp_path, resume=True)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_merged_experts_resume_from_their_saved_names(tmp_path):
    job = Job("mixtral", SMALL | dict(num_local_experts=4), args=EVERY_STEP)
    assert_relay_ends_like_stock(job, tmp_path, [STOCK, TP, ZERO3])


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)


def add_adapter(model):
    model.add_adapter(lora())
    return model


@pytest.mark.parametrize(
    "edit", [lambda model: peft.get_peft_model(model, lora(modules_to_save=["norm"])), add_adapter], ids=["peft", "own"]
)
def test_adapters_are_saved_whole_and_resume(tmp_path, edit):
    assert_relay_ends_like_stock(Job(config=SMALL, edit=edit, args=EVERY_STEP), tmp_path, [TP, ZERO3])


@pytest.mark.parametrize(
    ("layout", "edit"),
    [
        ((1, {}), lambda model: model),
        ((4, dict(tp_degree=2, zero_stage=2)), lambda model: model.bfloat16()),
        (PP, lambda model: model),
    ],
    ids=["one", "tp zero master weights", "pp"],
)
def test_same_layout_resumes_bitwise_with_dropout(tmp_path, layout, edit):
    job = Job(config=SMALL | dict(attention_dropout=0.3), edit=edit, args=EVERY_STEP | dict(max_steps=4))
    (whole, *_), want = train(job, *layout, tmp_path / "whole")
    (resumed, *_), got = train(job, *layout, resume=str(tmp_path / "whole/checkpoint-2"))
    assert resumed == whole
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_master_weights_and_loss_scale_carry_over_to_another_layout(tmp_path):
    def job(num_ranks, plugin, resume):
        args = EVERY_STEP | dict(max_steps=2)
        trainer = Job(config=SMALL, edit=lambda m: m.bfloat16(), args=args).make_trainer(tmp_path, num_ranks, plugin)
        trainer.colo.precision = MixedPrecision(None, LossScale(scale=1.0 if resume else 64.0))
        trainer.train(resume_from_checkpoint=resume)
        OptimizerCheckpoint(trainer.optimizer.sharded).save(tmp_path / f"again-{num_ranks}", {})
        return asdict(trainer.colo.engine.gradients.loss_scale)

    def whole_state(folder):
        shapes = {k: v["shape"] for k, v in json.loads((folder / INDEX_NAME).read_text())["parameters"].items()}
        saved = SavedState(folder, shapes)
        extents = {name: Extent(whole_block(shape), 0, math.prod(shape)) for name, shape in shapes.items()}
        return {k: saved.read(k, v).elementwise | {MASTER: saved.read_master(k, v)} for k, v in extents.items()}

    for num_ranks in (1, 2):
        (tmp_path / f"again-{num_ranks}").mkdir()
    first = on_ranks(2, job, *TP, None)[0]
    assert on_ranks(1, job, 1, {}, True) == [first] and (first["scale"], first["good_steps"]) == (64, 2)
    want = whole_state(tmp_path / "again-2")
    assert all(not torch.equal(s[MASTER], s[MASTER].bfloat16().float()) for s in want.values())
    torch.testing.assert_close(whole_state(tmp_path / "again-1"), want, rtol=0, atol=0)


@pytest.mark.parametrize("first", [STOCK, (1, {})], ids=["stock", "plugin"])
def test_changed_global_batch_gets_a_warning(tmp_path, first):
    def warnings_with(accumulation):
        records = []
        logging.getLogger("colo_plugin").addFilter(lambda record: records.append(record.getMessage()))
        resumed = Job(config=SMALL, args=dict(max_steps=2, gradient_accumulation_steps=accumulation))
        resumed.make_trainer(tmp_path, 1, {}).train(resume_from_checkpoint=True)
        return [text for text in records if "global batch" in text]

    train(Job(config=SMALL, args=EVERY_STEP | dict(max_steps=1)), *first, tmp_path)
    assert on_ranks(1, warnings_with, 4) == [[]]
    assert "global batch of 8, and this run has 4" in on_ranks(1, warnings_with, 2)[0][0]


TINY = Job(
    config=DECODER | dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, head_dim=4),
    args=EVERY_STEP,
)


def test_stored_version_1_checkpoint_still_resumes(tmp_path):
    """The folder holds TINY's `checkpoint-1` from four ranks (tp 2, ZeRO 1), and `final` from the stock Trainer."""
    shutil.copytree(VERSION_1, tmp_path / "run")
    _, got = train(TINY, 1, {}, tmp_path / "run", resume=True)
    assert_same_updates(saved_weights(VERSION_1 / "checkpoint-1"), got, saved_weights(VERSION_1 / "final"))


def test_a_stock_checkpoints_loss_scale_carries_over(tmp_path):
    job = Job(config=SMALL, args=EVERY_STEP | dict(max_steps=2))
    train(replace(job, options={"callbacks": [StopAt(1)]}), folder=tmp_path)
    torch.save(torch.amp.GradScaler("cpu", init_scale=32.0).state_dict(), tmp_path / "checkpoint-1/scaler.pt")

    def resume():
        trainer = job.make_trainer(tmp_path, 1, {})
        trainer.colo.precision = MixedPrecision(None, LossScale())
        trainer.train(resume_from_checkpoint=True)
        return trainer.colo.engine.gradients.loss_scale.scale

    assert on_ranks(1, resume) == [32.0]
