"""One run of the stock Trainer, kept for comparison with several layouts."""

from functools import cached_property

import pytest
import torch

from tests.training import assert_same_updates, starting_weights, train

LAYOUTS = {
    "tp": (2, dict(tp_degree=2)),
    "pp": (2, dict(pp_degree=2)),
    "zero3": (2, dict(zero_stage=3)),
    "placement": (1, dict(placement="cpu")),
}


def each_layout(*names):
    names = names or list(LAYOUTS)
    return pytest.mark.parametrize(("num_ranks", "plugin"), [LAYOUTS[name] for name in names], ids=names)


class Oracle:
    def __init__(self, job):
        self.job = job

    @cached_property
    def run(self):
        (result,), weights = train(self.job)
        return result, weights, starting_weights(self.job)

    def check(self, num_ranks, slack=1.0, **plugin):
        self.compare(*train(self.job, num_ranks, plugin), slack)

    def compare(self, ranks, got, slack=1.0):
        """Compares the losses, the gradient norms, `job.after` and every parameter's update."""
        result, want, start = self.run
        for rank in ranks:
            torch.testing.assert_close(rank, result, rtol=2e-4 * slack, atol=2e-5 * slack)
        assert_same_updates(start, got, want, 2e-3 * slack)
