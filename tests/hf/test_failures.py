"""Kills, signals, failed writes and silent ranks lose no saved work, and end every rank with the first cause."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainerCallback

from benchmarks import fault_run
from colo_plugin.checkpoint import folders
from colo_plugin.comm import deadlock, watchdog
from tests.ranks import RanksFailed, free_port, on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights, starting_weights, train

JOB = Job(config=DECODER | dict(num_hidden_layers=2), args=dict(save_strategy="steps", save_steps=1))
TP, ZERO3 = dict(tp_degree=2), dict(zero_stage=3)


class During(TrainerCallback):
    """Acts on some ranks as the second step begins."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1 and int(os.environ.get("RANK", 0)) in self.actions:
            self.actions[int(os.environ.get("RANK", 0))]()


def errors_of(actions, num_ranks, plugin, folder=None, **args):
    job = replace(JOB, args=JOB.args | args, options={"callbacks": [During(actions)]})
    with pytest.raises(RanksFailed) as failure:
        train(job, num_ranks, plugin, folder)
    assert len(failure.value.errors) == num_ranks
    return failure.value.errors


@pytest.fixture(scope="module")
def oracle():
    return starting_weights(JOB), train(JOB)[1]


@pytest.mark.parametrize("async_save", [False, True])
def test_seeded_kills_end_with_the_weights_of_the_uninterrupted_run(tmp_path, async_save):
    job = fault_run.make_job(4)
    got, _ = fault_run.survive(job, tmp_path, range(100, 104), async_save)
    assert_same_updates(starting_weights(job), got, train(job)[1])


@pytest.mark.parametrize("rank", [0, 1])
def test_full_disk_on_one_rank_leaves_the_last_checkpoint(tmp_path, oracle, rank):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    errors = errors_of({rank: fill_the_disk}, 2, ZERO3, tmp_path, save_total_limit=1)
    assert all(os.strerror(errno.EFBIG) in text and ".safetensors" in text for text in errors.values())
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
    assert_same_updates(oracle[0], train(JOB, 1, {}, tmp_path, resume=True)[1], oracle[1])


def test_sigterm_to_one_rank_saves_at_the_end_of_the_step_and_exits(tmp_path, oracle):
    errors = errors_of({1: lambda: os.kill(os.getpid(), signal.SIGTERM)}, 2, TP, tmp_path, save_steps=100)
    assert all("SystemExit: 143" in text for text in errors.values())
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert_same_updates(oracle[0], train(JOB, 2, ZERO3, tmp_path, resume=True)[1], oracle[1])


def fail():
    raise KeyError("the first cause")


def test_every_rank_shows_the_first_cause():
    for text in errors_of({2: fail}, 4, dict(tp_degree=2, pp_degree=2)).values():
        assert "KeyError: 'the first cause'" in text


def test_rank_that_is_stuck_outside_a_collective_is_ended_too(monkeypatch, capfd):
    """Under NCCL, a rank waits in this way for a dead peer."""
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 1)
    assert errors_of({0: threading.Event().wait, 1: fail}, 2, TP)[0] == "exit 1"
    assert "The first cause: rank 1 raised KeyError" in capfd.readouterr().err


def test_silent_rank_ends_the_job_at_the_timeout_naming_the_operation(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 1)
    errors = errors_of({1: threading.Event().wait}, 2, TP, ddp_timeout=5)
    assert "Rank 0 waited for a forward pass with gradients in the tensor-parallel group" in errors[0]


@pytest.mark.parametrize("call", ["save_model", "save_state"])
def test_saving_on_the_main_process_alone_gets_a_message(tmp_path, monkeypatch, call):
    def job():
        trainer = JOB.make_trainer(tmp_path, 2, TP)
        trainer.accelerator.prepare_model(trainer.model)
        if trainer.is_world_process_zero():
            (trainer.save_model if call == "save_model" else trainer.accelerator.save_state)(str(tmp_path / "alone"))
        trainer.accelerator.wait_for_everyone()

    monkeypatch.setattr(deadlock, "SAMPLE_SECONDS", 0.05)
    with pytest.raises(RanksFailed, match="Call it on all ranks"):
        on_ranks(2, job)
    assert not (tmp_path / "alone").exists()


def test_folder_that_ranks_do_not_share_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def job():
        os.mkdir(machine := tmp_path / os.environ["RANK"])
        os.chdir(machine)
        trainer = JOB.make_trainer("out", 2, ZERO3)
        with pytest.raises(ValueError, match=r"Ranks \[1\] do not share out with rank 0"):
            trainer.train()
        return trainer.state.global_step

    monkeypatch.setattr(folders, "SECONDS_TO_APPEAR", 0.2)
    assert on_ranks(2, job) == [0, 0]


SCRIPT = """
import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

folder = sys.argv[1]
options, rows = torch.load(f"{folder}/job.pt")
for resume in (None, f"{folder}/out/checkpoint-1"):
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
    assert type(model.lm_head.weight).__name__ == "OnDisk"
    trainer = Trainer(model, TrainingArguments(f"{folder}/out", **options), train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{folder}/{'resumed' if resume else 'trained'}")
"""


def test_two_launchers_train_and_resume_one_job_from_an_ordinary_script(tmp_path):
    rows = [{"input_ids": row["input_ids"][:5], "labels": row["input_ids"][:5]} for row in JOB.rows]
    job, options = replace(JOB, rows=rows), dict(
        max_steps=3, learning_rate=1e-2, adam_epsilon=1e-2, weight_decay=0.05, per_device_train_batch_size=2,
        gradient_accumulation_steps=4, save_steps=1, report_to=[], use_cpu=True,
    )  # fmt: skip
    on_ranks(1, lambda: job.model().save_pretrained(tmp_path / "model"))
    torch.save((options, rows), tmp_path / "job.pt")
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = dict(num_machines=2, num_processes=2, main_process_ip="127.0.0.1", main_process_port=free_port())
    (tmp_path / "colo.yaml").write_text(yaml.safe_dump(launch | dict(use_cpu=True, colo=dict(pp_degree=2))))
    command = [Path(sys.executable).with_name("accelerate"), "launch", "--config", "colo.yaml", "--machine_rank"]
    launchers = [subprocess.Popen([*command, str(machine), "train.py", tmp_path], cwd=tmp_path) for machine in (0, 1)]
    try:
        assert [launcher.wait(150) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    start, want = starting_weights(job), train(job)[1]
    for name in ("trained", "resumed"):
        assert_same_updates(start, saved_weights(tmp_path / name), want)
