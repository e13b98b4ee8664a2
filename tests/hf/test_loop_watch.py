"""In a hand-written loop, a failure on one rank ends the others, and a rank that is done does not."""

import multiprocessing.util
import os
import threading
import time

import pytest
import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin
from colo_plugin.comm import watchdog
from tests.ranks import RanksFailed, on_ranks


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.4)


def start_loop():
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)])
    accelerator.prepare(torch.nn.Linear(2, 2))
    return accelerator


def test_an_error_ends_a_rank_that_waits_elsewhere(capfd):
    def run():
        if start_loop().is_main_process:
            threading.Event().wait()  # as in an NCCL collective, which does not notice a dead peer
        try:
            raise KeyError("no such row")
        finally:
            multiprocessing.util._exit_function()  # as a forked rank does, if nothing catches the error

    with pytest.raises(RanksFailed) as failure:
        on_ranks(2, run)
    assert failure.value.errors[0] == "exit 1"
    assert "The first cause: rank 1 raised KeyError: 'no such row'" in capfd.readouterr().err


@pytest.mark.parametrize("end", [Accelerator.end_training, lambda _: torch.distributed.destroy_process_group()])
def test_the_main_process_may_go_on_after_the_others_have_left(end):
    def run():
        accelerator = start_loop()
        is_main = accelerator.is_main_process
        end(accelerator)
        time.sleep(1 if is_main else 0)
        return os.environ["RANK"]

    assert on_ranks(2, run) == ["0", "1"]
