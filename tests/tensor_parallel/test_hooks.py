"""Module hooks, and values that a block keeps, are of whole tensors."""

from contextlib import ExitStack

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer

from colo_plugin.tensor_parallel.region import Mode
from tests.adapters import import_peft_fully
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_fails_everywhere, assert_trains_like_stock, pad, token_rows

SHALLOW = DECODER | dict(num_hidden_layers=2)
BATCH = pad(token_rows(2, seed=1))


def setup_module():
    import_peft_fully()


def watching(*endings):
    class Watching(Trainer):
        """One pass with hooks, which are gone before backward, between two passes with none."""

        def compute_loss(self, model, inputs, **options):
            seen = []
            loss = model(**inputs).loss
            with ExitStack() as hooks:
                for name, module in model.named_modules():
                    if name.endswith(endings):
                        hooks.enter_context(module.register_forward_hook(lambda _, x, y: seen.extend([*x[:1], y])))
                loss = loss + model(**inputs).loss
            seen = [x for x in seen if torch.is_tensor(x) and x.is_floating_point()]
            return loss + model(**inputs).loss + sum(x.std() for x in seen)

    return Watching


def lora(**options):
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    return lambda model: peft.get_peft_model(model, config)


RECOMPUTE = dict(gradient_checkpointing=True, max_steps=2)
NORMS = Oracle(
    Job("qwen3", SHALLOW, trainer=watching("0.mlp.act_fn", "1.self_attn.q_norm", "layers.0"), args=RECOMPUTE)
)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_loss_from_hooks_trains_like_stock(sequence_parallel):
    NORMS.check(2, tp_degree=2, sequence_parallel=sequence_parallel)


def test_hooks_on_the_parts_of_adapters_and_inside_experts_train_like_stock():
    config = SHALLOW | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48, attention_bias=True)
    trainer = watching("q_proj.base_layer", "o_proj.lora_A.default", "act_fn")
    edit = lora(target_modules="all-linear", bias="all")
    job = Job("qwen3_moe", config, edit=edit, trainer=trainer, args=dict(max_steps=2))
    assert_trains_like_stock(job, 2, tp_degree=2)


def test_a_hook_on_one_attention_of_several_that_share_a_bias_trains_like_stock():
    config = dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=3, dropout_rate=0, decoder_start_token_id=0)
    trainer = watching("encoder.block.1.layer.0.SelfAttention.v")
    job = Job("t5", config, "AutoModelForSeq2SeqLM", trainer=trainer, args=dict(max_steps=1))
    assert_trains_like_stock(job, 2, tp_degree=2)


def observe(trainer):
    model, seen = trainer.model, {}
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[1].mlp

    def run(*handles):
        trainer.accelerator.backward(model(**BATCH).loss)
        for handle in handles:
            handle.remove()

    def anywhere(module, args):
        if module is mlp.act_fn:
            seen.update(anywhere=args[0].detach())

    run(mlp.down_proj.register_full_backward_hook(lambda _, grads, __: seen.update(backward=grads[0])))
    run(attention.register_forward_hook(lambda _, __, output: seen.update(weights=output[1].detach())))
    run(nn.modules.module.register_module_forward_pre_hook(anywhere))
    if dist.is_initialized() and dist.get_rank():
        run()
    else:
        run(mlp.up_proj.register_forward_hook(lambda _, __, output: seen.update(width=output.shape[-1])))
        assert seen.pop("width") == 80
    run()
    if hasattr(trainer, "colo"):
        assert all(region.is_localized for region in trainer.colo.models[model].regions)
    return seen


def test_every_kind_of_hook_sees_whole_tensors_even_on_one_rank_and_costs_nothing_once_removed():
    job = Job(config=SHALLOW | dict(attn_implementation="eager"), args=dict(max_steps=1), after=observe)
    assert_trains_like_stock(job, 2, tp_degree=2, sequence_parallel=True)


PENALTIES = []


class Keeping(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.number = 0.0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        if self.how == "list":
            PENALTIES.append(x.square().mean())
        elif self.how == "buffer":
            self.level.data.add_(x.detach().abs().mean())
        elif self.how == "number":
            self.number += x.abs().max().item()
        return x


class Penalised(Trainer):
    def compute_loss(self, model, inputs, **options):
        PENALTIES.clear()
        return model(**inputs).loss + sum(PENALTIES)


def test_what_a_block_keeps_is_of_whole_tensors():
    def edit(model):
        for layer, how in zip(model.model.layers, ("list", "buffer", "number", "nothing"), strict=True):
            layer.mlp.act_fn = nn.Sequential(layer.mlp.act_fn, Keeping(how))
        return model

    def after(trainer):
        if hasattr(trainer, "colo"):
            assert [region.mode for region in trainer.colo.models[trainer.model].regions].count(Mode.GATHERED) == 3
        return trainer.model.model.layers[2].mlp.act_fn[1].number

    job = Job(edit=edit, trainer=Penalised, after=after, args=dict(max_steps=1))
    assert_trains_like_stock(job, 2, tp_degree=2, sequence_parallel=True)


def test_a_layer_that_keeps_a_value_of_its_tokens_is_refused_sequence_parallelism():
    def edit(model):
        model.model.layers[1].input_layernorm = Keeping("buffer")
        return model

    assert_fails_everywhere(Job(config=SHALLOW, edit=edit), 2, "statistic", tp_degree=2, sequence_parallel=True)
