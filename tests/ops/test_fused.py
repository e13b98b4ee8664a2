"""The fused kernels stand in only for the same function, and train what the stock Trainer trains."""

import copy
import logging
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

from colo_plugin import ColoPlugin, gather_model
from colo_plugin.ops import compiled
from colo_plugin.ops.compiled import Kernel
from colo_plugin.ops.fused.install import Fusions
from tests.kernels import ALL_KERNELS, count_graphs, kernels_in, with_varied_norms
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows

SHALLOW = DECODER | dict(num_hidden_layers=2)
LLAMA = Job(config=SHALLOW, edit=with_varied_norms)
# Between them: an offset, GELU and a cap; a centred norm and neighbouring pairs; partial RoPE and one gate_up weight.
FAMILIES = [
    Job(family, SHALLOW | extra, edit=with_varied_norms)
    for family, extra in dict(gemma2={}, cohere={}, glm=dict(partial_rotary_factor=0.5), qwen3={}).items()
]
BATCH = pad(token_rows(3))


def prepare(stock, precision="no"):
    plugin = ColoPlugin(zero_stage=0, fused_kernels=True)
    accelerator = Accelerator(cpu=True, mixed_precision=precision, plugins=[plugin])
    return accelerator, accelerator.prepare(copy.deepcopy(stock))


def compare(accelerator, model, stock, batch=BATCH, tolerance=1e-4, run=None):
    """The loss and every gradient. Returns the kernels that ran."""
    run = run or (lambda each: each(**batch).loss)
    got = run(model)
    with torch.autocast("cpu", enabled=accelerator.mixed_precision == "bf16"):
        want = run(stock)
    kernels = kernels_in(got)
    accelerator.backward(got)
    want.backward()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=0)
    for (name, ours), its in zip(model.named_parameters(), stock.parameters(), strict=True):
        if its.requires_grad:
            assert (ours.grad - its.grad).norm() <= tolerance * its.grad.norm(), name
    model.zero_grad()
    stock.zero_grad()
    return kernels


def uncompiled(function, *args):
    with mock.patch.object(Kernel, "compiles", False):
        on_ranks(1, function, *args)


@contextmanager
def warnings_of_plugin():
    with mock.patch.object(logging.getLogger("colo_plugin"), "warning") as warning:
        yield warning.call_args_list


def test_each_family_gets_every_kernel_and_the_same_gradients():
    def run():
        for job in FAMILIES:
            stock = job.model()
            assert compare(*prepare(stock), stock).keys() == ALL_KERNELS, job.family

    uncompiled(run)


class Clamped(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class Counting(LlamaRMSNorm):
    num_calls = 0

    def forward(self, x):
        self.num_calls += 1
        return super().forward(x)


class NoisyInTraining(LlamaRMSNorm):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Detached(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon)


class Unnamed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.tiny = 1e-3

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.tiny).sqrt() * self.gain


class Steered(LlamaRMSNorm):
    """A plain norm until the script changes what `read` reads."""

    def __init__(self, read, **attributes):
        super().__init__(8)
        vars(self).update(attributes, read=read)

    def forward(self, x):
        return super().forward(x) * self.read(self)


class Adjustable(LlamaRMSNorm):
    gain = 1.0

    def finish(self, x):
        return x * self.gain

    def forward(self, x):
        return self.finish(super().forward(x))


class Shifted(LlamaMLP):
    def forward(self, x):
        return self.down_proj((self.act_fn(self.gate_proj(x)) + 1) * self.up_proj(x))


def test_a_module_is_known_by_what_it_computes_and_not_by_its_name():
    def run():
        lookalikes = [kind(8) for kind in (Clamped, Counting, NoisyInTraining, Detached)]
        assert not Fusions([*lookalikes, Shifted(LLAMA.model().config)]).counts()
        assert Fusions([Unnamed(8)]).counts() == {"norm": 1}
        block = LlamaMLP(LLAMA.model().config)
        block.statistics = np.zeros(3)
        assert Fusions([block]).counts() == {"gated activation": 1}

    uncompiled(run)


def test_a_norm_is_not_fused_if_it_reads_what_could_change_unseen():
    def run():
        assert Fusions([Steered(lambda norm: 1, unread=[])]).norms
        assert not Fusions([Steered(lambda norm: norm.gain, gain=torch.ones(()))]).norms
        assert not Fusions([Steered(lambda norm: 2 if norm.gains else 1, gains=[])]).norms
        assert not Fusions([Steered(lambda norm: norm.config.gain, config=SimpleNamespace(gain=1))]).norms
        assert not Fusions([Steered(lambda norm: getattr(norm, "gain", 1))]).norms
        plain = Steered(lambda norm: norm.gains[0], gains=(1,))
        assert list(Fusions([plain, Steered(plain.read, gains=(2,))]).norms) == [plain]

    uncompiled(run)


def test_a_norm_follows_a_change_of_its_class_settings_and_methods():
    def run():
        stock = LLAMA.model()
        stock.model.norm.__class__ = Adjustable
        accelerator, model = prepare(stock)
        assert compare(accelerator, model, stock)["norm"] == 5
        for name, value in dict(gain=torch.linspace(1, 2, 48), finish=lambda self, x: x.sin()).items():
            with mock.patch.object(Adjustable, name, value):
                assert compare(accelerator, model, stock)["norm"] == 4

    uncompiled(run)


def test_what_a_script_changes_after_sharding_takes_effect():
    def run():
        stock = LLAMA.model()
        accelerator, model = prepare(stock)
        assert compare(accelerator, model, stock) == {"norm": 5, "RoPE": 2, "gate": 2, "loss": 1}
        for first, second in (each.model.layers for each in (model, stock)):
            first.input_layernorm.variance_epsilon = 0.5
            first.post_attention_layernorm.weight.requires_grad_(False)
            first.mlp.act_fn.register_forward_hook(lambda module, args, output: output + 1)
            second.mlp.act_fn = nn.Tanh()
            second.input_layernorm.forward = torch.sin
            second.input_layernorm.weight.requires_grad_(False)
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)):
            assert compare(accelerator, model, stock) == {"norm": 3, "loss": 1}
        with mock.patch.object(LlamaRMSNorm, "forward", lambda self, x: x * self.weight):
            assert compare(accelerator, model, stock) == {"RoPE": 2, "loss": 1}

    uncompiled(run)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation_follows_its_own_forward_pass_while_hooks_come_and_go(is_reentrant):
    job = Job("phi3", SHALLOW | dict(use_cache=False))  # fused or not, its MLP saves tensors of the same shapes

    def three_passes(model):
        activation = model.model.layers[0].mlp.activation_fn
        loss = model(**BATCH).loss
        with activation.register_forward_hook(lambda *_: None):
            loss = loss + model(**BATCH).loss
        loss = loss + model(**BATCH).loss
        activation.register_forward_hook(lambda *_: None)
        return loss

    def run():
        stock = job.model().train()
        stock.gradient_checkpointing_enable(gradient_checkpointing_kwargs=dict(use_reentrant=is_reentrant))
        accelerator, model = prepare(stock)
        compare(accelerator, model, stock, run=three_passes)
        for each in (model, stock):
            each.model.layers[1].mlp.activation_fn.register_forward_hook(lambda module, args, output: output + 1)
        compare(accelerator, model, stock)

    uncompiled(run)


class ViewsItsResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = LlamaRMSNorm(8)

    def forward(self, x):
        rows = self.norm(x.transpose(1, 3)).transpose(1, 3).view(-1)
        q, k = apply_rotary_pos_emb(x, x, x[:, 0].detach().cos(), x[:, 0].detach().sin())
        return rows + q.view(-1) + k.view(-1)


def test_a_result_can_be_viewed_as_the_models_own_could():
    def run():
        stock, x = nn.Sequential(ViewsItsResults()), torch.randn(2, 8, 3, 4, requires_grad=True)
        got = prepare(stock)[1](x)
        assert kernels_in(got) == {"RoPE": 1}
        torch.testing.assert_close(got, stock(x))

    uncompiled(run)


def test_generation_agrees_and_a_gathered_model_has_no_kernels():
    def run():
        stock = LLAMA.model()
        accelerator, model = prepare(stock)
        options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
        prompt = BATCH["input_ids"][:, :4]
        with torch.inference_mode():
            torch.testing.assert_close(*(each.generate(prompt, **options).logits for each in (model, stock)))
        with pytest.raises(RuntimeError, match="second derivatives"):
            accelerator.backward(model(**BATCH).loss, create_graph=True)
        assert not kernels_in(gather_model(model)(**BATCH).loss)

    uncompiled(run)


def saved_bytes(model):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**BATCH)
    return sum(sizes.values())


def test_the_kernels_keep_fewer_activations():
    def run(fuses):
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0, fused_kernels=fuses)])
        return saved_bytes(accelerator.prepare(LLAMA.model()))

    with mock.patch.object(Kernel, "compiles", False):
        (fused,), (unfused,) = (on_ranks(1, run, fuses) for fuses in (True, False))
    assert fused < 0.85 * unfused


class ReadsItsInput(LlamaMLP):
    def forward(self, x):
        return super().forward(x) + x


def test_under_autocast_a_norm_writes_half_precision_only_where_nothing_can_tell():
    def run():
        stock = LLAMA.model()
        stock.model.layers[1].mlp.__class__ = ReadsItsInput
        accelerator, model = prepare(stock, "bf16")
        dtypes = []

        def noting(forward, x):
            dtypes.append((result := forward(x)).dtype)
            return result

        for norm in (module for module in model.modules() if isinstance(module, LlamaRMSNorm)):
            norm.forward = lambda x, forward=norm.forward: noting(forward, x)
        compare(accelerator, model, stock, tolerance=0.03)
        assert dtypes == [torch.bfloat16] * 3 + [torch.float32] * 2
        dtypes.clear()
        model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda module, args: None)
        model(**BATCH)
        assert dtypes[:3] == [torch.float32, torch.float32, torch.bfloat16]

    uncompiled(run)


def test_new_lengths_compile_nothing_anew():
    def run():
        stock = LLAMA.model()
        with count_graphs() as graphs:
            accelerator, model = prepare(stock)
            counts = []
            for num_rows, length in [(2, 7), (3, 9), (4, 12), (5, 5), (2, 24)]:
                compare(accelerator, model, stock, pad(token_rows(num_rows, lengths=(length, length + 1))))
                counts.append(len(graphs))
        assert Kernel.compiles
        assert counts == [9] * 5  # the compiler's trial, and four kernels each way

    on_ranks(1, run)


def halve(x):
    return x / 2


def test_a_kernel_runs_uncompiled_if_its_tensors_are_small_or_its_variants_too_many():
    @torch.no_grad()
    def run():
        kernel = Kernel(halve, (0,))
        compiled.MOST_VARIANTS = 2
        Kernel.smallest = 10
        with count_graphs() as graphs:
            for width in range(2, 10):
                assert kernel(torch.ones(2, width)).sum() == width
                assert len(graphs) == min(max(width - 4, 0), 2)
            with torch._dynamo.config.patch(recompile_limit=1):
                assert kernel(torch.ones(5, 2).T).sum() == 5
        assert len(graphs) == 2
        assert Kernel.compiles

    on_ranks(1, run)


def test_a_compiler_that_fails_during_training_gives_one_warning_and_the_same_gradients():
    def run():
        stock = LLAMA.model()
        with count_graphs(most=3), warnings_of_plugin() as warnings:
            compare(*prepare(stock), stock)
        assert ["could not be compiled" in str(call) for call in warnings] == [True]

    on_ranks(1, run)


def test_if_one_rank_has_no_compiler_none_fuses_and_one_warns():
    def run():
        rank = Accelerator(cpu=True, plugins=[ColoPlugin(tp_degree=2)]).local_process_index
        stock = LLAMA.model()
        with count_graphs(most=0 if rank else 9), warnings_of_plugin() as warnings:
            accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(tp_degree=2, fused_kernels=True)])
            loss = accelerator.prepare(copy.deepcopy(stock))(**BATCH).loss
        torch.testing.assert_close(loss, stock(**BATCH).loss)
        return kernels_in(loss), len(warnings)

    assert on_ranks(2, run) == [({"loss": 1}, 1), ({"loss": 1}, 0)]


def test_use_liger_kernel_trains_without_liger_and_says_so(tmp_path):
    def run():
        job = Job(config=SHALLOW, args=dict(use_liger_kernel=True, max_steps=1))
        with warnings_of_plugin() as warnings:
            trainer = job.make_trainer(tmp_path, plugin={})
            trainer.train()
        assert ["stand in for Liger" in str(call) for call in warnings] == [True]
        return trainer.evaluate(token_rows(2))["eval_loss"]

    def run_stock():
        trainer = Job(config=SHALLOW, args=dict(max_steps=1)).make_trainer(tmp_path)
        trainer.train()
        return trainer.evaluate(token_rows(2))["eval_loss"]

    assert on_ranks(1, run) == pytest.approx(on_ranks(1, run_stock), rel=1e-5)
