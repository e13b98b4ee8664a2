"""TRL's reward, KTO and ORPO trainers, against themselves in one process."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import KTOConfig, KTOTrainer, RewardConfig, RewardTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from colo_plugin import ColoPlugin
from tests.hf.test_trl import base_folder, make_rows, make_tokenizer, num_replicas
from tests.oracle import LAYOUTS
from tests.ranks import on_ranks
from tests.training import assert_same_updates, saved_weights

TRAINERS = {"reward": (RewardTrainer, RewardConfig), "kto": (KTOTrainer, KTOConfig), "orpo": (ORPOTrainer, ORPOConfig)}
QUICK = [("reward", "tp"), ("reward", "pp"), ("kto", "tp"), ("kto", "zero3"), ("orpo", "pp"), ("orpo", "zero3")]


def load(kind):
    torch.manual_seed(0)
    if kind == "reward":
        return AutoModelForSequenceClassification.from_pretrained(base_folder().name, num_labels=1)
    return AutoModelForCausalLM.from_pretrained(base_folder().name)


def rows_for(kind):
    pairs = make_rows(True, 24)
    if kind != "kto":
        return pairs
    rows = [dict(prompt=row["prompt"], completion=row["chosen"], label=i % 3 > 0) for i, row in enumerate(pairs)]
    return Dataset.from_list(rows)


@functools.cache
def run_trainer(kind, layout=None, num_ranks=1):
    """The losses, and the weights before and after. With no layout, it is the stock Trainer, on DDP if need be."""
    plugin = LAYOUTS[layout][1] if layout else None

    def run(folder):
        trainer_class, config_class = TRAINERS[kind]
        args = config_class(
            str(folder), use_cpu=True, bf16=False, max_steps=3, logging_steps=1, learning_rate=1e-2, adam_epsilon=1e-2,
            per_device_train_batch_size=4 // num_replicas(num_ranks, plugin or {}), gradient_accumulation_steps=2,
            save_strategy="no", report_to=[], disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        extra = {"plugins": [ColoPlugin(**{"tp_degree": 1} | plugin)]} if plugin else {}
        trainer = trainer_class(
            model=load(kind), args=args, train_dataset=rows_for(kind), processing_class=make_tokenizer(), **extra
        )
        trainer.train()
        trainer.save_model(folder / "final")
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    base_folder()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        on_ranks(1, lambda: load(kind).save_pretrained(folder / "start"))
        losses = on_ranks(num_ranks, run, folder)
        return losses, saved_weights(folder / "start"), saved_weights(folder / "final")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=[] if (kind, layout) in QUICK else pytest.mark.slow)
        for kind in TRAINERS
        for layout in LAYOUTS
    ],
)
def test_updates_equal_the_stock_trainers(kind, layout):
    num_ranks, plugin = LAYOUTS[layout]
    # KTO's and ORPO's own losses depend on how a batch is shared out, so for replicas the oracle is stock DDP.
    want_losses, start, want = run_trainer(kind, None, 1 if kind == "reward" else num_replicas(num_ranks, plugin))
    losses, _, got = run_trainer(kind, layout, num_ranks)
    torch.testing.assert_close(losses, want_losses[:1] * num_ranks, rtol=2e-4, atol=2e-5)
    assert_same_updates(start, got, want)
