"""Small training jobs, and their comparison with the oracle: the stock Trainer in one process."""

import importlib
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, Trainer, TrainingArguments
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import colo_plugin.hf.trainer.trainer  # noqa: F401  (imported once, before any fork)
from colo_plugin import ColoPlugin
from tests.ranks import RanksFailed, on_ranks

get_checkpoint_conversion_mapping("llama")  # builds a slow table for all families, once, before any fork

VOCABULARY = 67
GLOBAL_BATCH = 8
DECODER = dict(
    hidden_size=48, intermediate_size=80, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
    head_dim=8, max_position_embeddings=128, initializer_range=0.1,
)  # fmt: skip


def pad(rows):
    def stack(key, value):
        lists = [torch.as_tensor(row[key]) for row in rows]
        if not lists[0].dim():
            return torch.stack(lists)
        return torch.nn.utils.rnn.pad_sequence(lists, batch_first=True, padding_value=value)

    ids = stack("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": stack("labels", -100)}


def token_rows(count, seed=0, lengths=(5, 18)):
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        length = int(torch.randint(*lengths, (), generator=generator))
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        prompt = ids[0] % (length - 2)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


@dataclass
class Job:
    family: str = "llama"
    config: dict = field(default_factory=lambda: DECODER)
    auto_class: str = "AutoModelForCausalLM"
    args: dict = field(default_factory=dict)  # TrainingArguments
    rows: object = field(default_factory=lambda: token_rows(3 * GLOBAL_BATCH))
    edit: Callable = lambda model: model  # returns the model to train
    trainer: Callable = Trainer
    options: dict = field(default_factory=dict)  # for the trainer
    after: Callable = lambda trainer: None  # its result is compared too

    def __post_init__(self):
        importlib.import_module(
            transformers.CONFIG_MAPPING[self.family].__module__.replace("configuration", "modeling")
        )

    def launch(self, num_ranks, function, *args):
        return on_ranks(num_ranks, function, *args)

    def model(self):
        torch.manual_seed(0)
        ids = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
        config = AutoConfig.for_model(self.family, **ids | self.config)
        return self.edit(getattr(transformers, self.auto_class).from_config(config))

    def make_trainer(self, folder, num_ranks=1, plugin=None):
        """`plugin` holds ColoPlugin's arguments; `None` gives the stock Trainer."""
        replica = math.prod((plugin or {}).get(f"{axis}_degree") or 1 for axis in ("tp", "pp", "cp"))
        dp = max(num_ranks // replica, 1)  # the plugin refuses too few ranks
        # With a large epsilon, Adam's update still shows the gradient's scale.
        args = dict(
            output_dir=str(folder), use_cpu=True, max_steps=3, learning_rate=1e-2, adam_epsilon=1e-2,
            weight_decay=0.05, max_grad_norm=1.0, logging_steps=1, per_device_train_batch_size=2,
            per_device_eval_batch_size=2, gradient_accumulation_steps=GLOBAL_BATCH // 2 // dp, save_strategy="no",
            report_to=[], disable_tqdm=True,
        )  # fmt: skip
        extra = {} if plugin is None else {"plugins": [ColoPlugin(**{"tp_degree": 1} | plugin)]}
        given = {"data_collator": pad, "train_dataset": self.rows} | self.options | extra
        return self.trainer(model=self.model(), args=TrainingArguments(**args | self.args), **given)


def saved_weights(folder):
    files = [file for file in Path(folder).glob("*.safetensors") if not file.name.startswith("colo_")]
    return {key: value.clone() for file in files for key, value in load_file(file).items()}


def train(job, num_ranks=1, plugin=None, folder=None, resume=None):
    """Each rank's logs and `after` value, and the saved weights."""

    def run(folder):
        trainer = job.make_trainer(folder, num_ranks, plugin)
        trainer.train(resume_from_checkpoint=resume)
        logs = {key: [row[key] for row in trainer.state.log_history if key in row] for key in ("loss", "grad_norm")}
        after = job.after(trainer)
        trainer.save_model(f"{folder}/final")
        return logs | {"after": after}

    with tempfile.TemporaryDirectory() as scratch:
        return job.launch(num_ranks, run, folder or scratch), saved_weights(Path(folder or scratch) / "final")


def starting_weights(job):
    def save(folder):
        job.model().save_pretrained(folder)
        return saved_weights(folder)

    with tempfile.TemporaryDirectory() as scratch:
        return on_ranks(1, save, scratch)[0]


def assert_same_updates(start, got, want, tolerance=2e-3):
    assert got.keys() == want.keys()
    assert any(not torch.equal(want[name], start[name]) for name in want), "the oracle learned nothing"
    for name, value in want.items():
        error, update = (got[name].double() - value).norm(), (value.double() - start[name]).norm()
        assert error <= tolerance * update + 1e-6 * value.double().norm() + 1e-8, f"{name}: {error} of {update}"


def assert_trains_like_stock(job, num_ranks, slack=1.0, **plugin):
    """Compares the losses, the gradient norms, `job.after` and every parameter's update. Returns the ranks' results."""
    (oracle,), want = train(job)
    ranks, got = train(job, num_ranks, plugin)
    for rank in ranks:
        torch.testing.assert_close(rank, oracle, rtol=2e-4 * slack, atol=2e-5 * slack)
    assert_same_updates(starting_weights(job), got, want, 2e-3 * slack)
    return ranks


def assert_fails_everywhere(job, num_ranks, *phrases, **plugin):
    with pytest.raises(RanksFailed) as failure:
        train(job, num_ranks, plugin)
    assert len(failure.value.errors) == num_ranks
    for text in failure.value.errors.values():
        assert all(phrase in text for phrase in phrases), text
