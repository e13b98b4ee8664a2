"""Jobs whose layers are compiled, and a check that they were."""

import dataclasses

import torch
import torch._dynamo.backends.debugging  # imported once, before any fork

from colo_plugin.compiled.layers import compiler_of
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, starting_weights, token_rows, train

SHALLOW = DECODER | dict(num_hidden_layers=2)
COMPILE = dict(torch_compile_backend="aot_eager")
EQUAL_ROWS = token_rows(24, lengths=(9, 10))  # they need one graph, and two ranks split them unevenly
RECOMPUTE = dict(gradient_checkpointing=True)


class PatientJob(Job):
    """Inductor takes minutes on a slow machine."""

    def launch(self, num_ranks, function, *args):
        return on_ranks(num_ranks, function, *args, seconds=600)


def compile_report(model):
    """How many graphs the layers have needed, and why any ran uncompiled."""
    backends = compiler_of(model).backends
    return sum(each.num_graphs for each in backends), sorted(reason for each in backends for reason in each.reasons)


def assert_compiled_like_stock(job, num_ranks, slack=1.0, args=COMPILE, ask=lambda model: model, **plugin):
    """Only the plugin's run gets `args` and `ask`. Returns each rank's `compile_report`."""
    (oracle,), want = train(job)
    compiled = dataclasses.replace(
        job,
        args=job.args | args,
        edit=lambda model: ask(job.edit(model)),
        after=lambda trainer: (job.after(trainer), compile_report(trainer.model)),
    )
    ranks, got = train(compiled, num_ranks, plugin)
    for rank in ranks:
        torch.testing.assert_close(rank | {"after": rank["after"][0]}, oracle, rtol=2e-4 * slack, atol=2e-5 * slack)
    assert_same_updates(starting_weights(job), got, want, 2e-3 * slack)
    return [rank["after"][1] for rank in ranks]


def assert_all_compiled(reports, most_graphs):
    for num_graphs, reasons in reports:
        assert not reasons
        assert 1 <= num_graphs <= most_graphs
