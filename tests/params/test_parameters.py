"""What a script and a kernel get when they ask for a parameter."""

import ctypes
import tempfile

import pytest
import torch
from torch import nn

from colo_plugin import gather_model
from colo_plugin.tensor import ColoTensor, distspec
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, assert_trains_like_stock

SHALLOW = DECODER | dict(num_hidden_layers=2)
NAME = "model.layers.1.mlp.down_proj.weight"
LAYOUTS = [
    (2, dict(tp_degree=2)),
    (2, dict(pp_degree=2)),
    (2, dict(zero_stage=3)),
    (1, dict(placement="cpu")),
    (4, dict(tp_degree=2, zero_stage=3)),
]


@pytest.mark.parametrize(("num_ranks", "plugin"), LAYOUTS, ids=str)
def test_a_split_or_offloaded_parameter_is_a_colo_tensor_over_this_ranks_share(num_ranks, plugin, tmp_path):
    job = Job(config=SHALLOW)

    def run():
        want = job.model().get_parameter(NAME).detach()
        trainer = job.make_trainer(tmp_path, num_ranks, plugin)
        model = trainer.accelerator.prepare(trainer.model)
        parameter = model.get_parameter(NAME)
        assert all(isinstance(p, ColoTensor) for p in model.parameters() if p.dim() == 2)
        assert isinstance(parameter, nn.Parameter)
        assert parameter.shape == ((48, 40) if plugin == dict(tp_degree=2) else (48, 80))
        assert torch.equal(parameter.detach().redistribute(distspec.replicate()).to_local(), want)
        assert torch.zeros(2, dtype=torch.float64).to(parameter).dtype == torch.float32
        assert torch.zeros((), dtype=torch.float64).type_as(parameter).item() == 0
        torch.testing.assert_close(parameter.sum(), want.sum())
        if not parameter.share.is_whole:
            with pytest.raises(RuntimeError, match=r"sharded|another pipeline stage"):
                parameter.sum(0)
        return (parameter.detach() * 2).to_local().square().sum(), want

    ranks = on_ranks(num_ranks, run)
    torch.testing.assert_close(sum(total for total, _ in ranks), 4 * ranks[0][1].square().sum())


class ByAddress(torch.autograd.Function):
    """Multiplies as a kernel does, which is given an address and no tensor."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ read_address(weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ read_address(weight).T, x.flatten(0, -2).T @ grad.flatten(0, -2)


def read_address(tensor):
    address = tensor.data_ptr()
    assert address == tensor.untyped_storage().data_ptr() + 4 * tensor.storage_offset() != 0
    memory = (ctypes.c_float * tensor.numel()).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).view(tensor.shape).clone()


class Mixer(nn.Module):
    def __init__(self, norm, edits):
        super().__init__()
        self.norm = norm
        self.edits = edits
        self.matrix = nn.Parameter(torch.eye(48) + torch.randn(48, 48) / 10)

    def forward(self, x):
        if self.edits:
            self.matrix.data.clamp_(-0.5, 0.5)
        return ByAddress.apply(self.norm(x), self.matrix)


def with_mixers(model, edits=False):
    for layer in model.model.layers:
        layer.input_layernorm = Mixer(layer.input_layernorm, edits)
    model.model.norm = Mixer(model.model.norm, edits)
    return model


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(("num_ranks", "plugin"), LAYOUTS[1:4], ids=str)
def test_a_kernel_that_takes_a_weights_address_gets_its_values(num_ranks, plugin, recomputes):
    job = Job(config=SHALLOW, edit=with_mixers, args=dict(gradient_checkpointing=recomputes))
    assert_trains_like_stock(job, num_ranks, **plugin)


def test_a_module_that_layers_share_trains_like_stock_when_recomputed():
    def edit(model):
        first, second = with_mixers(model).model.layers
        second.input_layernorm = first.input_layernorm
        return model

    def run(plugin, num_ranks):
        job = Job(config=SHALLOW, edit=edit, args=dict(gradient_checkpointing=True))
        trainer = job.make_trainer(folder, num_ranks, plugin)
        trainer.train()
        return gather_model(trainer.model).state_dict()

    with tempfile.TemporaryDirectory() as folder:
        torch.testing.assert_close(on_ranks(2, run, dict(zero_stage=3), 2)[0], on_ranks(1, run, None, 1)[0])


def test_a_graph_does_not_keep_autocasts_copy_of_each_layers_weights(tmp_path):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(48, 4096))

        def forward(self, x):
            return x + (x @ self.matrix).mean()

    def edit(model):
        for layer in model.model.layers:
            layer.input_layernorm = Wide()
        return model

    def run():
        job = Job(config=DECODER | dict(num_hidden_layers=8), edit=edit, args=dict(bf16=True))
        trainer = job.make_trainer(tmp_path, 1, dict(placement="cpu", device_memory="1GiB"))
        model, ids = trainer.accelerator.prepare(trainer.model), torch.arange(3, 7).view(1, -1)
        loss, device = model(ids, labels=ids).loss, trainer.colo.engine.device
        assert loss.requires_grad
        return device.used() - device.model_bytes()

    assert on_ranks(1, run)[0] < 2 * 48 * 4096


def test_a_layer_that_edits_its_gathered_weight_is_refused():
    job = Job(config=SHALLOW, edit=lambda model: with_mixers(model, edits=True))
    assert_fails_everywhere(job, 2, "temporary copy", "zero_stage", zero_stage=3)


def test_a_layer_sees_real_storage_and_its_graph_does_not_pin_it(tmp_path):
    def run():
        job = Job(config=DECODER | dict(num_hidden_layers=8), edit=with_mixers)
        trainer = job.make_trainer(tmp_path, 1, dict(placement="cpu"))
        model, seen = trainer.accelerator.prepare(trainer.model), []
        for layer in model.model.layers:
            layer.input_layernorm.register_forward_pre_hook(
                lambda mixer, _: seen.append(mixer.matrix.untyped_storage().nbytes())
            )
        ids = torch.arange(3, 9).view(1, -1)
        loss = model(ids, labels=ids).loss
        held = trainer.colo.engine.device.model_bytes()
        trainer.accelerator.backward(loss)
        return seen, held

    ((seen, held),) = on_ranks(1, run)
    assert len(seen) == 8
    assert held < min(seen)
