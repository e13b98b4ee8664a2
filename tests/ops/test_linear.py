"""The tuned linear layer does no product or cast that it can spare."""

from collections import Counter

import torch
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode

from colo_plugin import ColoPlugin
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows

aten = torch.ops.aten
JOB = Job(config=DECODER | dict(num_hidden_layers=2, use_cache=False))
BATCH = pad(token_rows(2, lengths=(9, 10)))


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is aten.mm.out:
            self.counts["products"] += 1
        if func is aten._to_copy.default and (result.shape, result.dtype) == ((2, 9, 48), torch.bfloat16):
            self.counts["casts"] += 1
        return result


def prepare(recomputes=False, **options):
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(tp_degree=1)], **options)
    model = JOB.model().train()
    if recomputes:
        model.gradient_checkpointing_enable()
    return accelerator, accelerator.prepare(model)


def test_recomputation_stops_before_a_layers_last_product():
    def count(recomputes):
        accelerator, model = prepare(recomputes)
        loss = model(**BATCH).loss
        with Census() as census:
            accelerator.backward(loss)
        return census.counts["products"]

    (kept,), (recomputed,) = (on_ranks(1, count, recomputes) for recomputes in (False, True))
    assert recomputed - kept == 2 * 6  # of each layer's 7


def test_layers_that_share_an_input_cast_it_once():
    def count():
        _, model = prepare(mixed_precision="bf16")
        with Census() as census:
            model(**BATCH)
        return census.counts["casts"]

    assert on_ranks(1, count) == [2 * 2 + 1]  # each attention and MLP, and the head
