"""What gradient checkpointing keeps waits on the host, and the trained model is still the stock Trainer's."""

import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from colo_plugin import ColoPlugin
from tests.activations.jobs import GROWING_ROWS, REENTRANT, SHORT_RUN, short_tiles
from tests.compiled.jobs import COMPILE, EQUAL_ROWS, SHALLOW, assert_all_compiled, assert_compiled_like_stock
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.training import DECODER, GLOBAL_BATCH, Job, assert_fails_everywhere, pad, token_rows
from tests.zero.jobs import check

ORACLE = Oracle(Job(args=SHORT_RUN, rows=GROWING_ROWS))
ON = dict(offload_activations=True)
STRICT = ON | dict(device_memory=10**9)
TOKEN_BYTES = 4 * DECODER["hidden_size"]
slow = partial(pytest.param, marks=pytest.mark.slow)


def layer_input_bytes(rows):
    """Of one layer, in microbatches of two rows."""
    return sum(pad(rows[start : start + 2])["input_ids"].numel() for start in range(0, len(rows), 2)) * TOKEN_BYTES


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "args"),
    [
        (1, STRICT, {}),
        (2, dict(tp_degree=2, sequence_parallel=True), REENTRANT),
        (2, dict(pp_degree=2), {}),
        (2, dict(cp_degree=2, zero_stage=3), {}),
        slow(1, STRICT, REENTRANT),
        slow(2, dict(tp_degree=2), {}),
        slow(2, dict(tp_degree=2, sequence_parallel=True), {}),
        slow(2, dict(cp_degree=2), REENTRANT),
        slow(2, dict(zero_stage=3), {}),
        *(slow(2, dict(pp_degree=2, schedule=name), {}) for name in ("gpipe", "interleaved", "zero-bubble")),
    ],
    ids=str,
)
def test_each_layers_input_is_copied_once_and_nothing_else(num_ranks, plugin, args, tmp_path):
    ranks = check(ORACLE, tmp_path, num_ranks, replace(ORACLE.job, args=SHORT_RUN | args), **ON | plugin)
    down, up = (
        sum(rank["last_step"][f"{way}_bytes"] for rank in ranks) for way in ("device_to_host", "host_to_device")
    )
    num_copies = DECODER["num_hidden_layers"] * (2 if plugin == dict(tp_degree=2) else 1)
    if "sequence_parallel" in plugin and "__call__" in vars(GradientCheckpointingLayer):
        num_copies += 1  # older releases checkpoint the first layer before its tokens are split
    assert down == num_copies * layer_input_bytes(GROWING_ROWS[GLOBAL_BATCH:])
    assert down / 3 < up <= down  # the last layer's is often still on the device


@pytest.mark.parametrize(
    ("num_ranks", "plugin"), [(1, dict(placement="cpu")), slow(2, dict(tp_degree=2, placement="auto"))], ids=str
)
def test_it_works_with_a_placement_and_tiles(num_ranks, plugin, tmp_path):
    with short_tiles():
        check(ORACLE, tmp_path, num_ranks, device_memory=900_000, **ON | plugin)


def checkpoint_around_the_call(model):
    """As transformers did before it moved the checkpoint into `forward`."""
    kind = type(model.model.layers[0])

    def call(self, *args, **kwargs):
        run = partial(nn.Module.__call__, self, **kwargs)
        return self._gradient_checkpointing_func(run, *args) if self.gradient_checkpointing else run(*args)

    old = type(kind.__name__, (kind,), {"__call__": call})
    old.forward = getattr(kind.forward, "__wrapped__", kind.forward)
    model.config.use_cache = False
    for layer in model.model.layers:
        layer.__class__ = old
    return model


def test_a_checkpoint_around_the_layers_call_is_offloaded_too(tmp_path):
    job = replace(ORACLE.job, edit=checkpoint_around_the_call)
    ranks = check(ORACLE, tmp_path, 2, job, tp_degree=2, sequence_parallel=True, **ON)
    down = sum(rank["last_step"]["device_to_host_bytes"] for rank in ranks)
    assert down >= DECODER["num_hidden_layers"] * layer_input_bytes(GROWING_ROWS[GLOBAL_BATCH:])


@pytest.mark.slow
@pytest.mark.parametrize(("num_ranks", "plugin"), [(1, {}), (2, dict(zero_stage=3))], ids=str)
def test_compiled_layers_are_offloaded_and_stay_compiled(num_ranks, plugin):
    def has_offloaded(trainer):
        return not hasattr(trainer, "colo") or trainer.colo.engine.stash.pool.nbytes == 2 * 18 * TOKEN_BYTES

    job = Job(config=SHALLOW, rows=EQUAL_ROWS, args=SHORT_RUN, after=has_offloaded)
    assert_all_compiled(assert_compiled_like_stock(job, num_ranks, args=COMPILE, **ON | plugin), most_graphs=1)


def prepare(job, **plugin):
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0, **plugin)])
    model = job.model().train()
    model.gradient_checkpointing_enable()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return accelerator, model, optimizer


def test_two_forwards_a_retained_graph_and_a_dropped_one_reuse_the_same_host_memory():
    long, short = pad(token_rows(2, lengths=(20, 21))), pad(token_rows(2, lengths=(7, 8)))

    def run():
        stock = ORACLE.job.model()
        accelerator, model, _ = prepare(ORACLE.job, **STRICT)
        for _ in range(2):
            model(**long)
            loss = model(**short).loss * model(**long).loss
            accelerator.backward(loss, retain_graph=True)
            accelerator.backward(loss)
            (2 * stock(**short).loss * stock(**long).loss).backward()
        for got, want in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(got.grad, want.grad, rtol=1e-4, atol=1e-5)
        assert accelerator.colo.engine.stash.pool.nbytes == 4 * 2 * (20 + 7) * TOKEN_BYTES

        inputs = []
        layer = model.model.layers[1]
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        loss = model(**long).loss
        assert inputs[0]() is None

        layer.register_forward_hook(lambda _, args, output: args[0].add_(1) * 0 + output)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            accelerator.backward(model(**long).loss)

        with mock.patch.object(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**20, available=1000)):
            model(**short)
            with pytest.raises(MemoryError, match=r"out of host memory.*shorter rows"):
                model(**pad(token_rows(8, lengths=(40, 41))))

    on_ranks(1, run)


def test_under_auto_activations_leave_only_as_far_as_needed():
    job = Job(config=DECODER | dict(num_hidden_layers=12, intermediate_size=16, num_attention_heads=2))
    batch = pad(token_rows(24, lengths=(32, 33)))
    input_bytes = batch["input_ids"].numel() * TOKEN_BYTES

    def run(**plugin):
        accelerator, model, optimizer = prepare(job, **plugin)
        for _ in range(3):
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        engine = accelerator.colo.engine
        moved = engine.statistics.last_step["device_to_host_bytes"] / input_bytes
        return loss.item(), engine.statistics.peak_device_bytes(), moved, engine.stash.pool.nbytes / input_bytes

    ((want, peak, moved, pinned),) = on_ranks(1, run, placement="auto", **STRICT)
    assert moved == pinned == 0
    ((loss, _, moved, pinned),) = on_ranks(1, run, placement="auto", device_memory=peak, **ON)
    assert loss == pytest.approx(want, rel=1e-5)
    assert 1 <= moved <= 9
    assert pinned == int(moved)


def test_without_gradient_checkpointing_it_is_refused_on_every_rank():
    assert_fails_everywhere(Job(), 2, "offload_activations", "gradient_checkpointing=True", pp_degree=2, **ON)
