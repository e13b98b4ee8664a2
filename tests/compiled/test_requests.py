"""The ways in which a script asks for `torch.compile`, and what it is told when a layer stays uncompiled."""

from collections import OrderedDict

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin

from colo_plugin import ColoPlugin, gather_model
from tests.compiled.jobs import EQUAL_ROWS, SHALLOW, compile_report
from tests.ranks import RanksFailed, on_ranks
from tests.training import Job, pad

JOB = Job(config=SHALLOW)
BATCH = pad(EQUAL_ROWS[:2])
EAGER = dict(backend="eager")


def make_accelerator(**options):
    return Accelerator(cpu=True, plugins=[ColoPlugin(tp_degree=1)], **options)


def wrap_model(model):
    return torch.compile(model, **EAGER, fullgraph=True)


def compile_in_place(model):
    model.compile(**EAGER, fullgraph=True)
    return model


def wrap_layers(model):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer, **EAGER)
    return model


def wrap_forward(model):
    model.forward = torch.compile(model.forward, **EAGER)
    return model


def compile_blocks(model):
    for layer in model.model.layers:
        layer.mlp.compile(**EAGER)
    return model


def wrap_step(model):
    return torch.compile(lambda **batch: model(**batch), **EAGER)


def unchanged(model):
    return model


def assert_compiles(before=unchanged, after=unchanged, **options):
    def run():
        stock, model = JOB.model().train(), JOB.model().train()
        stock(**BATCH).loss.backward()
        accelerator = make_accelerator(**options)
        prepared = after(accelerator.prepare(before(model)))
        accelerator.backward(prepared(**BATCH).loss)
        assert compile_report(model) == (1, [])
        want = {name: parameter.grad for name, parameter in stock.named_parameters()}
        torch.testing.assert_close({name: parameter.grad for name, parameter in model.named_parameters()}, want)
        gather_model(model)
        assert model.state_dict().keys() == stock.state_dict().keys()

    on_ranks(1, run)


def slow(*asks):
    return [pytest.param(ask, marks=pytest.mark.slow) for ask in asks]


@pytest.mark.parametrize("ask", [wrap_layers, *slow(wrap_model, compile_in_place, wrap_forward, compile_blocks)])
def test_a_model_that_was_compiled_before_prepare_runs_a_layer_at_a_time(ask):
    assert_compiles(before=ask)


@pytest.mark.parametrize(
    "ask", [wrap_model, *slow(wrap_layers, compile_in_place, wrap_forward, compile_blocks, wrap_step)]
)
def test_a_model_that_is_compiled_after_prepare_runs_a_layer_at_a_time(ask):
    assert_compiles(after=ask)


@pytest.mark.slow
@pytest.mark.parametrize("is_regional", [False, True])
def test_accelerates_dynamo_settings_apply_to_each_layer(is_regional):
    assert_compiles(dynamo_plugin=TorchDynamoPlugin(backend="eager", use_regional_compilation=is_regional))


def test_a_hook_keeps_its_layer_uncompiled_and_is_refused_under_fullgraph():
    def run():
        model, seen = make_accelerator(dynamo_backend="eager").prepare(JOB.model().train()), []
        for layer in model.model.layers:
            layer.mlp._forward_hooks = OrderedDict()  # as scripts clear hooks whose handles they have lost
            layer.mlp.register_forward_hook(lambda *_: seen.append(True))
        model(**BATCH)
        assert len(seen) == 2
        assert compile_report(model) == (0, ["LlamaDecoderLayer runs uncompiled, since a module within it has a hook."])
        with pytest.raises(ValueError, match=r"has a hook.*fullgraph=True"):
            compile_in_place(model)(**BATCH)

    on_ranks(1, run)


def test_the_cudagraphs_backend_is_refused():
    def run():
        with pytest.raises(ValueError, match=r"cudagraphs.*inductor"):
            make_accelerator(dynamo_backend="cudagraphs").prepare(JOB.model())

    on_ranks(1, run)


@pytest.mark.slow
def test_a_layer_that_dynamo_cannot_trace_runs_as_it_is():
    def run():
        model = JOB.model().train()
        for layer in model.model.layers:
            layer.mlp.forward = lambda x, forward=layer.mlp.forward: forward(x) if x.sum() > 0 else -forward(x)
        want = model(**BATCH).loss
        torch.testing.assert_close(make_accelerator(dynamo_backend="eager").prepare(model)(**BATCH).loss, want)
        num_graphs, (reason,) = compile_report(model)
        assert num_graphs == 0 and "dynamo cannot trace it whole" in reason and __file__ in reason

    on_ranks(1, run)


def test_tp_ranks_fail_unless_all_of_them_leave_a_layer_uncompiled():
    def run(ranks):
        accelerator = Accelerator(cpu=True, dynamo_backend="eager", plugins=[ColoPlugin(tp_degree=2)])
        model = accelerator.prepare(JOB.model().train())
        for layer in model.model.layers if accelerator.local_process_index in ranks else ():
            norm = layer.input_layernorm
            norm.forward = lambda x, forward=norm.forward: print(end="") or forward(x)
        accelerator.backward(model(**BATCH).loss)
        return compile_report(model)[0]

    assert on_ranks(2, run, [0, 1]) == [0, 0]
    with pytest.raises(RanksFailed, match="a layer that cannot be compiled"):
        on_ranks(2, run, [0])
