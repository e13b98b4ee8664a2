"""A call on the main process alone ends with that cause, whatever its peer does meanwhile."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer

from colo_plugin.comm import deadlock
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, Job, pad, train

JOB = Job(config=DECODER | dict(num_hidden_layers=2), args=dict(max_steps=1))
TP, PP, ZERO3 = dict(tp_degree=2), dict(pp_degree=2), dict(zero_stage=3)
CALLS = {
    "forward": lambda trainer: trainer.model(**pad(JOB.rows[:2])),
    "block": lambda trainer: trainer.model.model.layers[0].mlp(torch.ones(1, 2, 48)),
    "evaluate": lambda trainer: trainer.evaluate(JOB.rows[:2]),
}
PEERS = {"trains": Trainer.train, "waits": lambda _: dist.barrier(), "exits": lambda _: os._exit(0)}


@pytest.mark.parametrize(
    ("plugin", "call", "peer"),
    [(TP, "block", "trains"), (PP, "forward", "waits"), (ZERO3, "forward", "exits"), (TP, "evaluate", "waits")],
)
def test_call_on_the_main_process_alone_gets_a_message(tmp_path, monkeypatch, plugin, call, peer):
    def run():
        trainer = JOB.make_trainer(tmp_path, 2, plugin)
        if call != "evaluate":  # which is then the first call to need the others
            trainer.accelerator.prepare_model(trainer.model)
        with torch.no_grad():
            (CALLS[call] if trainer.is_world_process_zero() else PEERS[peer])(trainer)

    monkeypatch.setattr(deadlock, "SAMPLE_SECONDS", 0.05)
    with pytest.raises(RanksFailed) as failure:
        on_ranks(2, run)
    assert "needs every rank" in failure.value.errors[0]


class LogsAlone(Trainer):
    def evaluate(self):
        if self.is_world_process_zero():
            self.log({"eval_runtime": 1.0, "loss": 2.0})


def test_main_process_may_log_alone_under_a_pipeline():
    def after(trainer):
        trainer.evaluate()
        return trainer.state.log_history[-1].get("eval_runtime")

    ranks, _ = train(replace(JOB, trainer=LogsAlone, after=after), 2, PP)
    assert [rank["after"] for rank in ranks] == [1.0, None]
