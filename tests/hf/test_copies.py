"""Copies and pickles of a sharded model are plain models."""

import copy
import io
import pickle

import pytest
import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin, gather_model, gathered
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows

JOB = Job(config=DECODER | dict(tie_word_embeddings=True, num_hidden_layers=2))
BATCH = pad(token_rows(2))


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"colo_plugin" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def outline(model):
    """Each module's type and attributes, and how many hooks it has."""
    return [
        (type(module), {key: isinstance(value, dict) and len(value) for key, value in vars(module).items()})
        for module in model.modules()
    ]


def prepared(plugin):
    accelerator, model = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)]), JOB.model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def step():
        accelerator.backward(model(**BATCH).loss)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@pytest.mark.parametrize(("num_ranks", "plugin"), [(2, dict(zero_stage=2)), (1, dict(placement="cpu"))])
def test_copies_are_plain_and_independent_where_nothing_is_split(num_ranks, plugin):
    def run():
        model, step = prepared(plugin)
        step()
        loss = model(**BATCH).loss.detach()
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), reloaded(model)]
        part = reloaded(model.model.layers[0].mlp)
        step()
        assert model(**BATCH).loss < loss
        for twin in twins:
            assert outline(twin) == outline(JOB.model())
            assert twin.lm_head.weight is twin.model.embed_tokens.weight
            (again := twin(**BATCH).loss).backward()
            torch.testing.assert_close(again, loss)
            assert all(type(p) is torch.nn.Parameter and not vars(p) and p.grad.any() for p in twin.parameters())
        torch.testing.assert_close(part.state_dict(), twins[0].model.layers[0].mlp.state_dict())
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in part.parameters())

    on_ranks(num_ranks, run)


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2)], ids=str)
def test_a_split_model_is_copied_when_gathered_and_keeps_its_hooks(plugin):
    def run():
        model, _ = prepared(plugin)
        for make_copy in (copy.deepcopy, pickle.dumps):
            with pytest.raises(RuntimeError, match=r"colo_plugin\.gathered"):
                make_copy(model)
        with gathered(model):
            twins = [copy.deepcopy(model), reloaded(model)]
        for twin in twins:
            assert outline(twin) == outline(JOB.model())
            torch.testing.assert_close(twin(**BATCH).loss, model(**BATCH).loss)
        norm = model.model.norm.weight
        model.lm_head.weight.register_hook(torch.zeros_like)
        plain = reloaded(gather_model(model))
        assert outline(plain) == outline(JOB.model())
        model(**BATCH).loss.backward()
        assert model.model.norm.weight is norm and norm.grad.any()
        assert not model.lm_head.weight.grad.any()

    on_ranks(2, run)


def test_a_copy_keeps_mixed_precision_and_a_pickle_does_without():
    def run():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", plugins=[ColoPlugin(zero_stage=0)])
        model = accelerator.prepare(JOB.model())
        twin, loaded, loss = copy.deepcopy(model), reloaded(model), model(**BATCH).loss
        model.lm_head.weight.data.zero_()
        torch.testing.assert_close(twin(**BATCH).loss, loss, rtol=1e-5, atol=0)
        torch.testing.assert_close(loaded(**BATCH).loss, JOB.model()(**BATCH).loss)

    on_ranks(1, run)
