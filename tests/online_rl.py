"""Small jobs for TRL's online trainers. The oracle is the stock trainer, with one process for each replica."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import DistillationTrainer, GRPOTrainer, RLOOTrainer  # noqa: F401  (imported once, before any fork)

from colo_plugin import ColoPlugin
from tests.hf.test_trl import make_tokenizer, num_replicas
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights, token_rows

BASE = Job(config=DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True))
LORA = dict(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
UNCOMPARED = ("runtime", "second", "_gib", "flos", "time")


@functools.cache
def base_folder():
    folder = tempfile.TemporaryDirectory()
    on_ranks(1, lambda: BASE.model().save_pretrained(folder.name))
    return folder


def load(kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(base_folder().name, **options)


def prompts(count, teachers=()):
    rows = token_rows(count, seed=count, lengths=(3, 8))
    texts = Dataset.from_list([{"prompt": " ".join(f"w{token}" for token in row["input_ids"])} for row in rows])
    return texts.add_column("teacher_id", list(teachers) * (count // len(teachers))) if teachers else texts


def count_sevens(completions, **_):
    return [text.count("7") + len(text) / 10 for text in completions]


@dataclass(frozen=True, eq=False)
class Case:
    trainer: str = "GRPO"
    args: dict = field(default_factory=dict)
    lora: bool = False
    loading: dict = field(default_factory=dict)  # of the policy
    reward: Callable = count_sevens
    has_reward_model: bool = False
    teachers: str = ""  # one letter names each, if there are several
    after: Callable = lambda trainer: None  # its result is returned beside the logs

    def make_trainer(self, folder, replicas, plugin):
        args = dict(
            output_dir=str(folder), use_cpu=True, bf16=False, max_steps=2, logging_steps=1, learning_rate=1e-2,
            adam_epsilon=1e-2, per_device_train_batch_size=2, per_device_eval_batch_size=2, max_completion_length=5,
            gradient_accumulation_steps=4 // replicas, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        extra = {} if plugin is None else {"plugins": [ColoPlugin(**{"tp_degree": 1} | plugin)]}
        torch.manual_seed(0)
        if self.trainer == "Distillation":
            several = {name: load(rms_norm_eps=0.1 * number) for number, name in enumerate(self.teachers, 1)}
            extra["teacher_model"] = several or load(rms_norm_eps=0.1)
        else:
            args |= dict(num_generations=4, beta=0.1)
            extra["reward_funcs"] = [self.reward]
        if self.has_reward_model:
            extra["reward_funcs"].append(load(AutoModelForSequenceClassification, num_labels=1))
            extra["reward_processing_classes"] = [None, make_tokenizer()]
        return getattr(trl, f"{self.trainer}Trainer")(
            model=load(**self.loading),
            args=getattr(trl, f"{self.trainer}Config")(**args | self.args),
            train_dataset=prompts(32, self.teachers),
            eval_dataset=prompts(2, self.teachers),
            processing_class=make_tokenizer(),
            peft_config=peft.LoraConfig(**LORA) if self.lora else None,
            **extra,
        )

    def train(self, folder, replicas, plugin):
        trainer = self.make_trainer(folder, replicas, plugin)
        if plugin is None:
            trainer.save_model(str(folder / "start"))
        trainer.train()
        trainer.save_model(str(folder / "final"))
        history = trainer.state.log_history
        assert plugin is None or history[0]["tokens_per_second"] > 0
        logs = [{key: value for key, value in row.items() if not key.endswith(UNCOMPARED)} for row in history]
        return logs, self.after(trainer)


@dataclass
class Result:
    logs: list  # each rank's
    after: list
    start: dict
    final: dict


def train_all(cases, num_ranks, plugin, launch=on_ranks):
    """One launch trains them all, one after another."""
    replicas = num_replicas(num_ranks, plugin or {})
    base_folder()
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name) / str(index) for index in range(len(cases))]
        jobs = list(zip(cases, folders, strict=True))
        ranks = launch(num_ranks, lambda: [case.train(folder, replicas, plugin) for case, folder in jobs])
        return {
            case: Result(*zip(*outputs, strict=True), saved_weights(folder / "start"), saved_weights(folder / "final"))
            for (case, folder), outputs in zip(jobs, zip(*ranks, strict=True), strict=True)
        }


@functools.cache
def stock(cases, replicas, launch=on_ranks):
    return train_all(cases, replicas, None, launch)


def check(cases, num_ranks, plugin, slack=1, launch=on_ranks):
    """Compares every logged metric and every parameter's update. Returns the results, and the oracle's."""
    wanted = stock(cases, num_replicas(num_ranks, plugin), launch)
    results = train_all(cases, num_ranks, plugin, launch)
    for case, got in results.items():
        want = wanted[case]
        for logs in got.logs:
            torch.testing.assert_close(logs, want.logs[0], rtol=1e-3 * slack, atol=5e-5 * slack)
        assert_same_updates(want.start, got.final, want.final, 2e-3 * slack)
    return results, wanted
