"""CPU ranks on several machines share no memory, so their tensors travel over torch.distributed, as a GPU's do."""

import errno
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_same_updates, train
from tests.zero.jobs import predictions

ORACLE = Oracle(Job(config=DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True), after=predictions))
# Every function of torch.distributed ends in one of these methods. Their names depend on torch's version.
METHODS = {
    "all-reduce": ["allreduce"],
    "all-gather": ["_allgather_base", "all_gather_single"],
    "reduce-scatter": ["_reduce_scatter_base", "reduce_scatter_single"],
    "send": ["send"],
}


def refuse_shared_memory(event, args):
    if event in ("open", "os.mkdir") and str(args[0]).startswith("/dev/shm"):
        raise OSError(errno.EROFS, "This test has no shared memory", args[0])


def without_shared_memory(model):
    """It runs in each forked rank, before the plugin starts. An audit hook cannot be removed again."""
    sys.addaudithook(refuse_shared_memory)
    return model


class Traffic(TrainerCallback):
    """Counts the floats that each kind of operation is given in the last step, which leaves out start-up's."""

    def __init__(self):
        self.floats = Counter()
        self.last_step = Counter()

    def on_train_begin(self, *args, **kwargs):
        for kind, names in METHODS.items():
            for name in names:
                if hasattr(dist.ProcessGroup, name):
                    setattr(dist.ProcessGroup, name, self.counting(kind, getattr(dist.ProcessGroup, name)))

    def on_step_begin(self, *args, **kwargs):
        self.floats.clear()

    def on_step_end(self, *args, **kwargs):
        self.last_step = Counter(self.floats)

    def counting(self, kind, method):
        def call(process_group, tensors, *args, **kwargs):
            for tensor in tensors if isinstance(tensors, list) else [tensors]:
                self.floats[kind] += tensor.numel() * tensor.is_floating_point()
            return method(process_group, tensors, *args, **kwargs)

        return call


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "kinds"),
    [
        pytest.param(2, dict(tp_degree=2), ["all-reduce"], id="tp"),
        pytest.param(2, dict(pp_degree=2), ["send"], id="pp"),
        pytest.param(2, dict(zero_stage=1), ["all-gather", "reduce-scatter"], id="zero1"),
        pytest.param(2, dict(zero_stage=3), ["all-gather", "reduce-scatter"], id="zero3"),
        pytest.param(4, dict(pp_degree=2, zero_stage=2), ["send", "all-gather", "reduce-scatter"], id="pp-zero2"),
    ],
)
def test_training_over_gloo_equals_stock(num_ranks, plugin, kinds):
    traffic = Traffic()

    def after(trainer):
        for kind in kinds:
            # More than losses and norms come to.
            assert traffic.last_step[kind] > 1000, f"{kind} is missing from {traffic.last_step}"
        return predictions(trainer)

    result, want, start = ORACLE.run
    job = replace(ORACLE.job, edit=without_shared_memory, options=dict(callbacks=[traffic]), after=after)
    ranks, got = train(job, num_ranks, plugin)
    for rank in ranks:
        torch.testing.assert_close(rank, result, rtol=2e-4, atol=2e-5)
    assert_same_updates(start, got, want)
