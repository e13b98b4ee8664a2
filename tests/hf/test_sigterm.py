"""SIGTERM, as launchers and schedulers send it: to a rank and all of its children."""

import multiprocessing
import os
import signal
import threading
from dataclasses import replace

import psutil
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from colo_plugin import ColoPlugin
from colo_plugin.hf.accelerator import loop_signal
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, Job, pad

JOB = Job(config=DECODER | dict(num_hidden_layers=1))


def signal_own_group():
    """From a child, since a worker tells its parent's signal from others."""
    targets = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    if not (sender := os.fork()):
        for target in targets:
            os.kill(target, signal.SIGTERM)
        os._exit(0)
    os.waitpid(sender, 0)


class InSecondStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.action()


def test_trainer_with_workers_saves_and_then_runs_the_scripts_own_handler(tmp_path):
    def run():
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.extend(os.listdir(tmp_path)))
        args = dict(dataloader_num_workers=2, dataloader_persistent_workers=True)
        job = replace(JOB, args=args, options={"callbacks": [InSecondStep(signal_own_group)]})
        run.trainer = job.make_trainer(tmp_path, 2, dict(tp_degree=2))  # its workers last until the process ends
        with pytest.raises(SystemExit, match="143"):
            run.trainer.train()
        return "checkpoint-2" in seen

    assert on_ranks(2, run) == [True, True]


def test_a_process_that_is_forked_during_training_can_be_terminated(tmp_path):
    def fork_and_terminate():
        context = multiprocessing.get_context("fork")
        has_started = context.Event()
        child = context.Process(target=lambda: (has_started.set(), threading.Event().wait(30)))
        child.start()
        has_started.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    job = replace(JOB, options={"callbacks": [InSecondStep(fork_and_terminate)]})
    assert on_ranks(1, lambda: job.make_trainer(tmp_path, 1, {}).train().global_step) == [3]


def loop(plugin, in_second_step=lambda: None, resume=None, num_workers=0, **options):
    """Three steps of two microbatches, or the last of them."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, plugins=[ColoPlugin(**plugin)], **options)
    model = JOB.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = DataLoader(JOB.rows[8 if resume else 0 : 12], 2, collate_fn=pad, num_workers=num_workers)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if resume:
        accelerator.load_state(resume)
    for index, batch in enumerate(loader):
        with accelerator.accumulate(model):
            if index == 2:
                in_second_step()
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return accelerator, accelerator.get_state_dict(model)


def test_a_loop_finishes_its_step_on_all_ranks_and_resumes_bit_for_bit(tmp_path):
    def run():
        plugin, action = dict(tp_degree=2), signal_own_group if os.environ["RANK"] == "1" else lambda: None
        _, want = loop(plugin)
        with pytest.raises(SystemExit, match="143"):
            loop(plugin, action, num_workers=1, project_dir=str(tmp_path))
        _, got = loop(plugin, resume=tmp_path / "sigterm-state")
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    on_ranks(2, run)


def test_a_plain_loop_stops_on_all_pipeline_stages(tmp_path):
    def run():
        accelerator = Accelerator(cpu=True, project_dir=str(tmp_path), plugins=[ColoPlugin(pp_degree=2)])
        model = replace(JOB, config=DECODER).model()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with pytest.raises(SystemExit, match="143"):
            for step in range(3):
                accelerator.backward(model(**pad(JOB.rows[:2])).loss)
                if step == 1:
                    signal.raise_signal(signal.SIGTERM)
                optimizer.step()

    on_ranks(2, run)
    assert os.listdir(tmp_path) == ["sigterm-state"]


def test_a_loop_keeps_its_own_handler_and_its_own_folders(tmp_path):
    def run():
        accelerator, _ = loop(dict(zero_stage=1))
        accelerator.save_state(tmp_path / "step_3")
        signal.raise_signal(signal.SIGTERM)
        accelerator._optimizers[0].step()
        with pytest.raises(SystemExit, match="143"):
            accelerator._models[0](**pad(JOB.rows[:2]))
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append("own"))
        loop(dict(zero_stage=1), signal_own_group, num_workers=1)
        return seen

    assert on_ranks(1, run) == [["own"]]
    assert sorted(os.listdir(tmp_path)) == ["sigterm-after-step_3", "step_3"]


def test_sigterm_still_ends_a_process_whose_loop_is_over(monkeypatch):
    def run():
        run.accelerator, _ = loop(dict(zero_stage=1))
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait()

    monkeypatch.setattr(loop_signal, "SPARE_SECONDS", 0.3)
    with pytest.raises(RanksFailed, match=r"exit (143|-15)"):
        on_ranks(1, run)
