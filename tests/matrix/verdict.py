"""Runs a draw. It has to match the stock Trainer, or be refused by name on every rank before the first update."""

import tempfile
from dataclasses import replace
from functools import partial

import torch._dynamo.backends.debugging

from colo_plugin.check.verdict import Outcome, Reference, Trained
from tests.adapters import import_peft_fully
from tests.matrix.jobs import Refused, make_job
from tests.oracle import Oracle
from tests.training import train

import_peft_fully()


def comparison(draw, job):
    """A function that raises unless a run's logs and weights are the stock Trainer's."""
    oracle = Oracle(job)
    if not draw.script.bf16:
        # A last bit can move a value of 8-bit state to the next of its 256 levels.
        return partial(oracle.compare, slack=10 if draw.script.optimizer == "adamw_8bit" else 1)

    def trained(logs, weights):
        return Trained(weights, logs["grad_norm"], num_held=0, num_gathered=0)

    def compare_within_rounding(ranks, weights):
        """As `colo check` does: the stock Trainer's own distance from float32 measures the rounding."""
        *exact, start = in_float32.run
        logs, rounded, _ = oracle.run
        reference = Reference(start, trained(*exact), trained(logs, rounded))
        assert weights.keys() == rounded.keys()
        for rank in ranks:
            verdict = reference.judge([trained(rank, weights)])
            assert verdict.outcome is Outcome.EXACT, verdict.detail
            torch.testing.assert_close(rank["loss"] + rank["after"], logs["loss"] + logs["after"], rtol=0.01, atol=0)

    in_float32 = Oracle(replace(job, args=job.args | dict(bf16=False)))
    return compare_within_rounding


def check(draw):
    """The refusal's text, or `None` if the draw trained like the stock Trainer. Anything else raises."""
    job = make_job(draw)
    compare = comparison(draw, job)
    with tempfile.TemporaryDirectory() as folder:
        runs = [(draw.layout, f"{folder}/first", None)]
        if draw.resume_layout:
            runs.append((draw.resume_layout, f"{folder}/resumed", f"{folder}/first/checkpoint-{draw.resume_step}"))
        for layout, output, checkpoint in runs:
            ranks, weights = train(job, layout.num_ranks, layout.settings, output, checkpoint)
            if any(isinstance(rank, Refused) for rank in ranks):
                assert_refused_by_name(ranks, layout.settings)
                return ranks[0].message
            compare(ranks, weights)
    return None


def assert_refused_by_name(ranks, settings):
    for rank in ranks:
        assert isinstance(rank, Refused), f"only some ranks were refused: {ranks}"
        assert rank.num_updates == 0, f"refused after an update: {rank.message}"
        assert any(key in rank.message for key in settings), f"the refusal names no drawn setting: {rank.message}"
