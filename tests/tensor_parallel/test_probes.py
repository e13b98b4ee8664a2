"""Blocks that only look fit for local heads or split tokens."""

import pytest
import torch
from torch import nn

from colo_plugin.tensor_parallel.region import Mode
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, assert_trains_like_stock

SHALLOW = DECODER | dict(num_hidden_layers=2)


class Normed(nn.Module):
    """An activation with a weightless norm over the MLP's features."""

    def __init__(self, when):
        super().__init__()
        self.when = when

    def forward(self, x):
        x = nn.functional.silu(x)
        return x * x.square().mean(-1, keepdim=True).rsqrt() if self.training in self.when else x


def normed(*when, dtype=torch.float32):
    def edit(model):
        for layer in model.model.layers:
            layer.mlp.act_fn = Normed(when)
        return model.to(dtype)

    return edit


def modes_after_sharding(job, folder):
    def run():
        trainer = job.make_trainer(folder, 2, dict(tp_degree=2))
        model = trainer.accelerator.prepare(trainer.model)
        return {(type(region.module).__name__, region.mode) for region in trainer.colo.models[model].regions}

    return on_ranks(2, run)[0]


def test_a_block_that_differs_only_in_training_trains_like_stock():
    assert_trains_like_stock(Job(config=SHALLOW, edit=normed(True)), 2, tp_degree=2)


@pytest.mark.parametrize(
    "job",
    [
        Job(config=SHALLOW, edit=normed(False)),
        # Over so many features, each half's norm is within bf16's rounding of the whole's.
        Job(config=SHALLOW | dict(intermediate_size=2**16), edit=normed(True, False, dtype=torch.bfloat16)),
    ],
    ids=["only-in-evaluation", "wide-in-bf16"],
)
def test_a_norm_over_features_keeps_its_block_gathered_and_no_other(job, tmp_path):
    assert modes_after_sharding(job, tmp_path) == {("LlamaMLP", Mode.GATHERED), ("LlamaAttention", Mode.FROM_INPUTS)}


def test_dropout_does_not_keep_a_block_gathered(tmp_path):
    job = Job("gpt2", dict(n_embd=32, n_layer=2, n_head=4))
    assert Mode.GATHERED not in {mode for _, mode in modes_after_sharding(job, tmp_path)}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_calls = 0
        self.register_buffer("total", torch.zeros(()))
        self.level = torch.zeros(())
        self.losses = []

    def forward(self, x):
        self.num_calls += 1
        self.total += 1
        self.level.add_(1)
        self.losses.append(x.mean())
        return x


@pytest.mark.parametrize("plugin", [dict(tp_degree=2, sequence_parallel=True), dict(pp_degree=2)], ids=str)
def test_probes_leave_no_trace(plugin, tmp_path):
    def run():
        trainer = Job(config=SHALLOW | dict(attention_dropout=0.5)).make_trainer(tmp_path, 2, plugin)
        model = trainer.model.eval()
        counting = model.model.layers[0].mlp.act_fn = Counting().train()
        before = torch.get_rng_state()
        trainer.accelerator.prepare(model)
        assert torch.equal(torch.get_rng_state(), before)
        assert [module for module in model.modules() if module.training] == [counting]
        assert model.model.layers[0].self_attn.attention_dropout == 0.5
        return counting.num_calls, counting.total.item(), counting.level.item(), counting.losses

    assert on_ranks(2, run) == [(0, 0, 0, [])] * 2


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2)], ids=str)
def test_hooks_that_transformers_installs_during_a_probe_are_not_doubled(plugin):
    def num_router_logits(trainer):
        return len(trainer.model(torch.arange(3, 9).view(1, -1)).router_logits)

    config = SHALLOW | dict(num_local_experts=4, output_router_logits=True)
    assert_trains_like_stock(Job("mixtral", config, after=num_router_logits), 2, **plugin)


def test_noise_over_features_keeps_its_block_gathered(tmp_path):
    def edit(model):
        for layer in model.model.layers:
            layer.mlp.act_fn.forward = lambda h: h + 0.1 * h.std(-1, keepdim=True)
        return model

    assert ("LlamaMLP", Mode.GATHERED) in modes_after_sharding(Job(config=SHALLOW, edit=edit), tmp_path)


def test_a_model_that_needs_labels_in_training_still_runs_locally(tmp_path):
    def edit(model):
        def require_labels(module, args, kwargs):
            assert not module.training or "labels" in kwargs

        model.register_forward_pre_hook(require_labels, with_kwargs=True)
        return model

    job = Job(config=SHALLOW, edit=edit)
    assert {mode for _, mode in modes_after_sharding(job, tmp_path)} == {Mode.FROM_INPUTS}
    assert_trains_like_stock(job, 2, tp_degree=2, sequence_parallel=True)


def test_a_forward_that_bypasses_the_row_after_sharding_is_refused(tmp_path):
    def run():
        trainer = Job(config=SHALLOW).make_trainer(tmp_path, 2, dict(tp_degree=2))
        model = trainer.accelerator.prepare(trainer.model)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x: (x @ mlp.up_proj.weight.T) @ mlp.down_proj.weight.T
        with pytest.raises(ValueError, match="before the model is sharded"):
            trainer.train()

    on_ranks(2, run)


class TokenNorm(nn.Module):
    def forward(self, x):
        return x - 0.01 * x.mean(1, keepdim=True)


def mix_inside_a_layer(model):
    model.model.layers[1].post_attention_layernorm = TokenNorm()
    return model.bfloat16()


def as_model_code(hook):
    """The model's own code between its layers, and not a script's hook, which would get whole sequences."""
    hook.__module__ = "transformers.utils.output_capturing"
    return hook


def read_between_layers(model):
    kept = []
    model.model.layers[0].register_forward_hook(as_model_code(lambda _, __, y: kept.append(y.mean(1, keepdim=True))))
    model.model.norm.register_forward_hook(lambda _, __, output: output + kept.pop())
    return model


@pytest.mark.parametrize(("edit", "cause"), [(mix_inside_a_layer, "mix tokens"), (read_between_layers, "between")])
def test_sequence_parallelism_is_refused_where_a_shard_would_pass_for_the_whole(edit, cause):
    assert_fails_everywhere(Job(config=SHALLOW, edit=edit), 2, cause, tp_degree=2, sequence_parallel=True)


def test_a_model_that_mixes_tokens_on_their_way_to_the_next_layer_gets_whole_ones_there():
    def edit(model):
        model.model.layers[0].register_forward_hook(as_model_code(lambda _, __, y: y + y.cumsum(1) / 10))
        return model

    assert_trains_like_stock(Job(config=SHALLOW, edit=edit), 2, tp_degree=2, sequence_parallel=True)
