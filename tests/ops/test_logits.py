"""Whatever a script does with the promised logits, it gets what real ones would give."""

import copy
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from colo_plugin import ColoPlugin
from colo_plugin.ops import loss_plan
from colo_plugin.ops.logits import Head
from tests.ranks import on_ranks
from tests.training import DECODER, VOCABULARY, Job, pad, token_rows

JOB = Job(config=DECODER | dict(num_hidden_layers=1, tie_word_embeddings=True))
BATCH = pad(token_rows(3))
LABELS = BATCH.pop("labels")


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def edit_then_use_a_view(logits):
    flat = logits.view(-1, VOCABULARY)
    logits /= 2
    return cross_entropy(flat, LABELS.flatten())


FUSED = [
    lambda x: cross_entropy(x.float().view(-1, VOCABULARY), LABELS.flatten()),
    lambda x: cross_entropy((torch.tanh(x / 3) * 3).view(-1, VOCABULARY), LABELS.flatten(), reduction="sum"),
    lambda x: cross_entropy(x[..., :-1, :].reshape(-1, VOCABULARY), LABELS[:, 1:].flatten(), reduction="none")[
        ::2
    ].sum(),
]
READ = [
    lambda x: cross_entropy(x.view(-1, VOCABULARY), LABELS.flatten(), label_smoothing=0.1),
    lambda x: x[..., :5].log_softmax(-1).mean(),
    lambda x: Opaque.apply(x * 0.5).square().mean(),
    edit_then_use_a_view,
    lambda x: x[:, :-1].stride(0) / 1000 * x.square().mean(),  # as a kernel that is given a pointer and strides
]


def check_counted_labels(accelerator, model, stock):
    """The model's own loss knows how many labels there are, and never asks the device which."""
    few = LABELS.masked_fill(torch.arange(LABELS.shape[1]) % 3 > 0, -100)
    every = LABELS.clamp(min=0)
    batches = [dict(labels=labels) for labels in (LABELS, few, every)]
    batches += [dict(labels=few, shift_labels=every), dict(labels=few * 0 - 100, num_items_in_batch=3)]
    for batch in batches:
        with mock.patch.object(torch.Tensor, "nonzero", side_effect=AssertionError):
            got = model(**BATCH, **batch).loss
        assert_same(accelerator, model, got, stock, stock(**BATCH, **batch).loss)
    options = dict(labels=every, ignore_index=int(every[0, 1]))
    assert_same(accelerator, model, model(**BATCH, **options).loss, stock, stock(**BATCH, **options).loss)
    assert model.loss_function is stock.loss_function


def assert_same(accelerator, model, got, stock, want):
    accelerator.backward(got)
    want.backward()
    torch.testing.assert_close(got, want)
    grads = [[parameter.grad for parameter in each.parameters()] for each in (model, stock)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    model.zero_grad()
    stock.zero_grad()


def compare(kept_elements):
    loss_plan._BLOCK_ELEMENTS, loss_plan.SMALLEST_BLOCK, loss_plan._KEPT_ELEMENTS = 1, 16, kept_elements
    stock, reads, read = JOB.model(), [], Head.logits
    Head.logits = lambda *args: reads.append(1) or read(*args)
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)])
    model = accelerator.prepare(copy.deepcopy(stock))
    for loss_of in FUSED + READ:
        assert_same(accelerator, model, loss_of(model(**BATCH).logits), stock, loss_of(stock(**BATCH).logits))
        assert bool(reads) == (loss_of in READ)
        reads.clear()

    check_counted_labels(accelerator, model, stock)

    embeddings = model.get_input_embeddings()(BATCH["input_ids"])
    torch.autograd.grad(FUSED[0](model(inputs_embeds=embeddings).logits), embeddings)
    assert accelerator.clip_grad_norm_(model.parameters(), 1.0) == 0, (
        "asking for an input's gradient trained the weights"
    )


@pytest.mark.parametrize("kept_elements", [0, 1500, 2**20], ids=["recomputed", "partly kept", "kept"])
def test_losses_and_gradients_match_and_logits_are_built_only_when_read(kept_elements):
    on_ranks(1, compare, kept_elements)


def test_labels_that_are_added_during_the_forward_pass_are_never_skipped():
    def run():
        stock, labels = JOB.model(), LABELS.clone()
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)])
        model = accelerator.prepare(copy.deepcopy(stock))

        def add_labels(*_):
            edited.clamp_(min=0)

        model.model.register_forward_pre_hook(add_labels)
        edited = labels
        assert_same(accelerator, model, model(**BATCH, labels=labels).loss, stock, stock(**BATCH, labels=labels).loss)
        edited = labels.copy_(LABELS).data
        with pytest.raises(RuntimeError, match="Labels were added"):
            model(**BATCH, labels=labels)

    on_ranks(1, run)
