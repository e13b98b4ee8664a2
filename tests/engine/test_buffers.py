"""Buffers that change in training, against stock DDP with as many replicas."""

import torch
from torch import nn

from colo_plugin.engine.buffers import Buffers
from tests.training import Job, assert_same_updates, starting_weights, token_rows, train

EVAL_ROWS = token_rows(4, seed=1, lengths=(8, 9))


class Centred(nn.Module):
    """Keeps a moving average through `.data`, as codebooks do, and uses it in training too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(48))

    def forward(self, x):
        centred = x - self.mean
        if self.training:
            self.mean.data.lerp_(x.detach().mean((0, 1)), 0.3)
        return centred


class Normed(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def count_calls(module, args):
    module.num_calls = module.num_calls + module.training


def with_buffers(model):
    """Before, inside and after the layers."""
    body = model.model
    body.centre = Centred()
    body.embed_tokens.register_forward_hook(lambda _, args, output: body.centre(output))
    body.register_buffer("num_calls", torch.tensor(0))
    body.register_forward_pre_hook(count_calls)
    for layer in body.layers:
        layer.post_attention_layernorm = nn.Sequential(Centred(), layer.post_attention_layernorm)
    body.norm = nn.Sequential(Centred(), Normed(48))
    return model


JOB = Job(edit=with_buffers, after=lambda trainer: trainer.predict(EVAL_ROWS).predictions)


def test_they_come_from_their_own_stage_and_the_first_replica():
    oracle, want = train(JOB, 2)
    ranks, got = train(JOB, 4, dict(pp_degree=2, schedule="interleaved"))
    for rank in ranks:
        torch.testing.assert_close(rank, oracle[0], rtol=2e-4, atol=2e-5)
    assert_same_updates(starting_weights(JOB), got, want)


def test_constant_buffers_are_never_sent_in_training(monkeypatch):
    sent, broadcast = [], Buffers._broadcast
    monkeypatch.setattr(
        Buffers, "_broadcast", lambda *args, **kwargs: (sent.extend(args[1]), broadcast(*args, **kwargs))
    )

    def with_constant(model):
        model.register_buffer("constant", torch.ones(3))
        return model

    ranks, _ = train(Job(edit=with_constant, after=lambda _: len(sent)), 2, dict(zero_stage=1))
    assert [rank["after"] for rank in ranks] == [0, 0]
