"""Long rows go through the MLP and the loss in tiles, and the trained model is still the stock Trainer's."""

from dataclasses import replace
from functools import partial

import peft
import peft.helpers
import pytest
import torch
from accelerate import Accelerator
from torch import nn

from colo_plugin import ColoPlugin
from colo_plugin.activations.tile_plan import mlp_tile_length
from colo_plugin.activations.tokenwise import is_tokenwise
from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.params.structure import ModelStructure
from tests.activations.jobs import GROWING_ROWS, REENTRANT, SHORT_RUN, short_tiles
from tests.adapters import import_peft_fully
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows
from tests.zero.jobs import check

import_peft_fully()
TWO_LAYERS = DECODER | dict(num_hidden_layers=2, mlp_bias=True)
ORACLE = Oracle(Job(config=TWO_LAYERS, args=SHORT_RUN, rows=GROWING_ROWS))
KEPT = {}
H100 = 72 * 2**30
slow = partial(pytest.param, marks=pytest.mark.slow)


def note_products(name):
    """The number of tokens in each product of the linear layers with this in their name, from now on."""
    counts, multiply = [], LocalLinear.multiply

    def noting(self, x, *args):
        if name in self.param.spec.name and not self.param.context.state.is_probing:
            counts.append(x.shape[:-1].numel())
        multiply(self, x, *args)

    LocalLinear.multiply = noting
    return counts


def must_tile(job):
    counts = []

    def edit(model):
        counts.append(note_products("up_proj"))
        return job.edit(model)

    def after(trainer):
        assert max(counts[0]) <= 9

    return replace(job, edit=edit, after=after)


def test_tiles_start_far_above_ordinary_lengths_and_are_nearly_equal():
    assert mlp_tile_length(32768, 14336, 2, H100) == 32768
    assert mlp_tile_length(8192, 14336, 2, 20 * 2**30) == 8192
    for num_tokens in (60_001, 2**17, 2**20 + 1):
        length = mlp_tile_length(num_tokens, 14336, 2, H100)
        assert 8192 < length < 16384
        assert -num_tokens % length < num_tokens / length


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "args"),
    [
        (2, dict(tp_degree=2), {}),
        (2, dict(zero_stage=3), REENTRANT),
        (2, dict(pp_degree=2, schedule="zero-bubble"), dict(gradient_checkpointing=False)),
        (2, dict(cp_degree=2), {}),
        slow(2, dict(tp_degree=2), REENTRANT),
        slow(2, dict(zero_stage=3), dict(gradient_checkpointing=False)),
        slow(4, dict(tp_degree=2, cp_degree=2, zero_stage=3, offload_activations=True), {}),
    ],
    ids=str,
)
def test_tiles_train_like_whole_rows(num_ranks, plugin, args, tmp_path):
    with short_tiles():
        check(ORACLE, tmp_path, num_ranks, must_tile(replace(ORACLE.job, args=SHORT_RUN | args)), **plugin)


@pytest.mark.slow
def test_adapters_train_alike_in_tiles_with_offloading(tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    oracle = Oracle(replace(ORACLE.job, edit=partial(peft.get_peft_model, peft_config=config)))
    with short_tiles():
        check(oracle, tmp_path, 2, must_tile(oracle.job), tp_degree=2, offload_activations=True)


def test_each_tile_is_recomputed_once_with_its_dropout_and_a_hook_sees_whole_rows():
    batch = pad(token_rows(2, lengths=(9, 10)))

    def run():
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)])
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
        model = peft.get_peft_model(ORACLE.job.model(), config).train()
        model.gradient_checkpointing_enable()
        model = accelerator.prepare(model)
        mlp = model.base_model.model.model.layers[0].mlp
        counts, weight = note_products("layers.0.mlp.up_proj.base"), mlp.up_proj.lora_A["default"].weight

        def loss():
            torch.manual_seed(0)
            return model(**batch).loss

        # The graph is one from before the hook, and its recomputation must still go by tiles.
        first, shapes = loss(), []
        with mlp.act_fn.register_forward_hook(lambda _, args, output: shapes.append(output.shape[:2])):
            second = loss()
            assert (counts, shapes) == ([9, 9, 18], [(2, 9)])
            accelerator.backward(first + 0 * second)

        # Only the masks of the forward pass give the slope of its loss.
        step = 1e-2 * weight.grad / weight.grad.norm()
        want = 2 * (weight.grad * step).sum()
        with torch.no_grad():
            weight += step
            above = loss()
            weight -= 2 * step
            assert (above - loss()).item() == pytest.approx(want.item(), rel=1e-2)

    def run_plain():
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)])
        model = ORACLE.job.model().train()
        model.gradient_checkpointing_enable()
        model = accelerator.prepare(model)
        counts = note_products("layers.0.mlp.up_proj")
        accelerator.backward(model(**batch).loss)
        assert counts == [9] * 4

    with short_tiles():
        on_ranks(1, run)
        on_ranks(1, run_plain)


def test_tiles_are_recomputed_with_the_adapters_scale_of_their_forward_pass():
    def run(plugins):
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        accelerator = Accelerator(cpu=True, **plugins)
        model = accelerator.prepare(peft.get_peft_model(ORACLE.job.model(), config).train())
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            loss = model(**pad(token_rows(2, lengths=(12, 13)))).loss
        accelerator.backward(loss)
        return [weight.grad.clone() for weight in model.parameters() if weight.requires_grad]

    with short_tiles():
        torch.testing.assert_close(on_ranks(1, run, dict(plugins=[ColoPlugin(zero_stage=0)])), on_ranks(1, run, {}))


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "gpt2", "gpt_neox"])
def test_the_mlps_of_known_families_are_tokenwise_and_their_attention_is_not(family):
    structure = describe(Job(family, TWO_LAYERS).model(), Settings())
    blocks = (pair for pair in structure.layers[0].named_children() if len(list(pair[1].children())) > 1)
    assert [name for name, block in blocks if is_tokenwise(block, structure)] == ["mlp"]


@pytest.mark.parametrize(
    ("between", "is_shown"),
    [
        (lambda x: x.relu() ** 2 * x[..., :1].sigmoid(), True),
        (lambda x: x.cumsum(1), False),
        (lambda x: x - x.mean(1, keepdim=True), False),
        (lambda x: x.chunk(2, dim=1)[0], False),
        (lambda x: x[:, :5], False),
        (lambda x: x if x.shape[1] < 100_000 else x / 2, False),
        (lambda x: x / len(x), False),
        (lambda x: x * torch.ones(5, 1), False),
        (lambda x: x * torch.rand(()), False),
        (lambda x: (x, x), False),
        (lambda x: KEPT.update(latest=x) or x, False),
    ],
)
def test_a_block_that_may_mix_tokens_or_count_them_is_not_tiled(between, is_shown):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(4, 4)
            self.down = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))

        def forward(self, x):
            return self.down(between(self.up(x)))

    block = Block()
    assert is_tokenwise(block, ModelStructure(block)) == is_shown
