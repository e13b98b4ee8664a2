"""With async_save, training goes on while a checkpoint is written, and the checkpoint is that of its own step."""

import errno
import json
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from colo_plugin.checkpoint import background, writer
from colo_plugin.hf.trainer.async_save import reasons_to_block
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights, starting_weights, token_rows, train

TIED = DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True)
EVERY_STEP = dict(save_strategy="steps", save_steps=1)
ASYNC = dict(async_save=True)
JOB = Job(config=TIED, args=EVERY_STEP)
MIXTRAL = Job("mixtral", DECODER | dict(num_hidden_layers=1, num_local_experts=4), args=EVERY_STEP)


class SlowDisk(TrainerCallback):
    """Holds each write back until the next step has changed the weights. A blocking save would time out."""

    def __init__(self, fails_on=None):
        self.fails_on = fails_on

    def on_train_begin(self, args, state, control, **_):
        self.gate = threading.Event()
        write = writer.write_tensors

        def write_late(path, *args):
            assert self.gate.wait(20), "training did not go on"
            if self.fails_on == (os.environ.get("RANK"), path.parent.name):
                raise OSError(errno.ENOSPC, "No space left on device", str(path))
            return write(path, *args)

        writer.write_tensors = write_late

    def on_step_end(self, args, state, control, **_):
        self.gate.set()
        background.join()
        if state.global_step < state.max_steps:
            self.gate.clear()


def on_slow_disk(job, *callbacks, **options):
    return replace(job, options=job.options | dict(callbacks=[SlowDisk(**options), *callbacks]))


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))


@pytest.mark.parametrize(
    ("job", "num_ranks", "plugin", "num_files"),
    [
        (JOB, 1, dict(placement="cpu"), 1),
        (JOB, 2, dict(zero_stage=1), 2),
        (JOB, 4, dict(tp_degree=2, zero_stage=3), 4),
        (JOB, 2, dict(pp_degree=2), 2),
        (MIXTRAL, 2, dict(ep_degree=2), 2),
        (replace(JOB, edit=with_lora), 2, dict(zero_stage=3), 0),
    ],
    ids=["offloaded", "zero-1", "tp-zero-3", "pp", "experts", "lora"],
)
def test_a_checkpoint_holds_its_own_step_though_training_went_on(tmp_path, job, num_ranks, plugin, num_files):
    _, want = train(job, folder=tmp_path / "stock")
    train(on_slow_disk(job), num_ranks, plugin | ASYNC, tmp_path)
    folder, start = tmp_path / "checkpoint-1", starting_weights(job)
    assert len(list(folder.glob("model*.safetensors"))) == num_files
    assert_same_updates(start, saved_weights(folder), saved_weights(tmp_path / "stock/checkpoint-1"))
    _, resumed = train(job, 1, {}, resume=str(folder))
    assert_same_updates(start, resumed, want)
    if num_files:
        (report,) = on_ranks(1, lambda: AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1])
        assert not any(report.values())


def test_a_failed_write_stops_every_rank_at_the_next_step_and_keeps_the_last_checkpoint(tmp_path):
    job = replace(JOB, args=dict(save_strategy="steps", save_steps=2, max_steps=8, save_total_limit=1))

    def run():
        trainer = on_slow_disk(job, fails_on=("1", "checkpoint-4")).make_trainer(tmp_path, 2, ASYNC)
        with pytest.raises((OSError, RuntimeError), match=r"No space left.*checkpoint-4"):
            trainer.train()
        return trainer.state.global_step

    assert on_ranks(2, run) == [5, 5]
    assert os.listdir(tmp_path) == ["checkpoint-2"]


class CommitsInsideTheLoss(Trainer):
    """The last stage's write ends inside its loss. The first stage need not compute one."""

    def open_gate(self):
        next(each for each in self.callback_handler.callbacks if isinstance(each, SlowDisk)).gate.set()

    def training_step(self, *args, **kwargs):
        if self.args.local_process_index == 0:
            self.open_gate()
        return super().training_step(*args, **kwargs)

    def compute_loss(self, *args, **kwargs):
        if self.args.local_process_index == 1:
            self.open_gate()
            background.join()
        return super().compute_loss(*args, **kwargs)


class Uploader(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_save(self, args, state, control, model, lr_scheduler, **_):
        saved = json.loads(Path(args.output_dir, f"checkpoint-{state.global_step}/trainer_state.json").read_text())
        self.seen.append((saved["global_step"], lr_scheduler.last_epoch))


class PatientUploader(Uploader):
    supports_async_save = True


class ReadsItsCheckpoint(Trainer):
    def _save_checkpoint(self, *args):
        super()._save_checkpoint(*args)
        assert Path(self.args.output_dir, f"checkpoint-{self.state.global_step}").exists()


def test_the_threads_commit_in_the_middle_of_a_pipeline_step(tmp_path):
    """There, the plugin redirects the script's collectives over all ranks."""
    job = on_slow_disk(replace(JOB, trainer=CommitsInsideTheLoss))
    train(job, 2, dict(pp_degree=2) | ASYNC, tmp_path)
    for step in (1, 2):
        listed = json.loads((tmp_path / f"checkpoint-{step}/colo_checksums.json").read_text())["files"]
        assert {*listed, "colo_checksums.json"} == set(os.listdir(tmp_path / f"checkpoint-{step}"))


def test_on_save_finds_each_checkpoint_and_comes_late_only_if_the_script_allows_it(tmp_path, caplog):
    def run(job, name):
        caplog.clear()
        trainer = replace(job, args=EVERY_STEP | dict(save_total_limit=1)).make_trainer(tmp_path / name, 2, ASYNC)
        trainer.train()
        return job.options["callbacks"][-1].seen, caplog.text

    def run_all():
        return (
            run(replace(JOB, options=dict(callbacks=[Uploader()])), "callback"),
            run(replace(JOB, trainer=ReadsItsCheckpoint, options=dict(callbacks=[PatientUploader()])), "subclass"),
            run(on_slow_disk(JOB, PatientUploader()), "patient"),
        )

    callback, subclass, patient = on_ranks(2, run_all)[0]
    assert callback[0] == subclass[0] == [(1, 1), (2, 2), (3, 3)]
    assert callback[1].count("Uploader.on_save") == subclass[1].count("ReadsItsCheckpoint._save_checkpoint") == 1
    assert patient[0] == [(1, 2), (2, 3), (3, 3)] and "async_save" not in patient[1]


def test_a_method_that_is_set_on_an_instance_blocks_too(tmp_path):
    callback = TrainerCallback()
    callback.on_save = lambda *args, **kwargs: None

    def reasons(folder):
        trainer = replace(JOB, options=dict(callbacks=[callback])).make_trainer(folder, 1, ASYNC)
        trainer._save_checkpoint = trainer._save_checkpoint
        return [reason.split()[0] for reason in reasons_to_block(trainer)]

    assert on_ranks(1, reasons, tmp_path) == [["Trainer._save_checkpoint", "TrainerCallback.on_save"]]


def test_the_best_checkpoint_is_kept_and_loaded_while_loader_workers_come_and_go(tmp_path):
    best = dict(eval_strategy="steps", eval_steps=1, load_best_model_at_end=True, save_total_limit=1)
    worst = dict(metric_for_best_model="loss", greater_is_better=True, dataloader_num_workers=1)
    job = replace(JOB, args=EVERY_STEP | best | worst, options=dict(eval_dataset=JOB.rows[:4]))
    _, want = train(job, folder=tmp_path / "stock")
    _, got = train(on_slow_disk(job), 2, dict(zero_stage=3) | ASYNC, tmp_path / "ours")
    assert_same_updates(starting_weights(job), got, want)
    assert [path.name for path in tmp_path.glob("ours/checkpoint-*")] == ["checkpoint-1"]
    assert not list(tmp_path.rglob(".colo*"))


class Terminates(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2 and args.local_process_index == 1:
            signal.raise_signal(signal.SIGTERM)


def test_sigterm_exits_only_once_its_checkpoint_is_on_disk(tmp_path):
    def run():
        trainer = Job(config=TIED, rows=token_rows(24), options=dict(callbacks=[Terminates()]))
        with pytest.raises(SystemExit, match="143"):
            trainer.make_trainer(tmp_path, 2, ASYNC).train()
        return os.listdir(tmp_path)

    assert on_ranks(2, run) == [["checkpoint-2"]] * 2
