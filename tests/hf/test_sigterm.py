"""SIGTERM, as launchers and schedulers send it: to a rank and all of its children."""

import multiprocessing
import os
import signal
import threading
from dataclasses import replace

import psutil
import pytest
from transformers import TrainerCallback

from tests.ranks import on_ranks
from tests.training import DECODER, Job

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
