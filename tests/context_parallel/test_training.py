"""Training with split rows, against the stock Trainer in one process."""

import json
import logging

import peft
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, Trainer
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import eager_mask

from colo_plugin.context_parallel import mask, tiles
from colo_plugin.context_parallel.layers import gathered_in_layers
from colo_plugin.hf.models import attention
from colo_plugin.ops.compiled import Kernel
from tests.adapters import import_peft_fully
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_fails_everywhere, assert_trains_like_stock, token_rows, train
from tests.zero.jobs import RECOMPUTE, predictions

import_peft_fully()

SHALLOW = DECODER | dict(num_hidden_layers=2)
SHORT = dict(max_steps=2)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)


@pytest.fixture(autouse=True)
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(attention, "LARGEST_DENSE_MASK", 64)
    monkeypatch.setattr(tiles, "SHORTEST_UNMASKED", 4)
    monkeypatch.setitem(mask._HEIGHTS, "cpu", 6)


def predictions_of_split_layers(trainer):
    assert not hasattr(trainer, "colo") or not gathered_in_layers(trainer.model)
    return predictions(trainer)


def split_job(family="llama", config=SHALLOW, args=SHORT, **options):
    return Job(family, config, args=args, after=predictions_of_split_layers, **options)


UNEVEN_HEADS = SHALLOW | dict(num_attention_heads=6, tie_word_embeddings=True)
LLAMA = Oracle(split_job(config=UNEVEN_HEADS, args=SHORT | RECOMPUTE))


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        (3, dict(cp_degree=3, zero_stage=3, placement="auto", device_memory=600_000)),
        (4, dict(cp_degree=2, tp_degree=2, zero_stage=2)),
        (4, dict(cp_degree=2, zero_stage=3, zero_shard_degree=2)),
    ],
)
def test_cp_combines_with_the_other_axes(num_ranks, plugin):
    LLAMA.check(num_ranks, **plugin)


def test_the_routers_loss_and_logits_cross_pipeline_stages():
    config = SHALLOW | EXPERTS | dict(output_router_logits=True, router_aux_loss_coef=0.5)
    assert_trains_like_stock(Job("mixtral", config, args=SHORT), 4, cp_degree=2, pp_degree=2)


def test_a_fused_gate_whose_activation_is_the_second_factor(monkeypatch):
    monkeypatch.setattr(Kernel, "compiles", False)
    assert_trains_like_stock(split_job("phi3"), 2, cp_degree=2, fused_kernels=True)


def test_sinks_and_windows_with_more_ranks_than_heads():
    config = SHALLOW | EXPERTS | dict(num_attention_heads=2, num_key_value_heads=1, sliding_window=4)
    assert_trains_like_stock(split_job("gpt_oss", config, SHORT | RECOMPUTE), 3, cp_degree=3)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def test_capped_logits_with_lora_and_reentrant_checkpointing():
    config = SHALLOW | dict(sliding_window=4, attn_logit_softcapping=0.5, attn_implementation="eager")
    args = SHORT | RECOMPUTE | dict(gradient_checkpointing_kwargs=dict(use_reentrant=True))
    assert_trains_like_stock(split_job("gemma2", config, args, edit=with_lora), 2, cp_degree=2)


def test_a_temperature_and_a_rope_that_change_only_in_long_rows():
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=100.0)
    config = SHALLOW | EXPERTS | dict(intermediate_size_mlp=80, no_rope_layers=[1, 0], attention_chunk_size=16)
    config |= dict(floor_scale=24, attn_scale=2.0, max_position_embeddings=24, rope_parameters=rope)
    job = split_job("llama4_text", config, rows=token_rows(16, lengths=(30, 41)))
    assert_trains_like_stock(job, 2, cp_degree=2)


def test_a_layer_that_mixes_tokens_outside_attention_gathers_them_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("colo_plugin"), "handlers", [logging.FileHandler(tmp_path / "log")])
    config = SHALLOW | dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
    assert_trains_like_stock(Job("lfm2", config, args=SHORT | RECOMPUTE), 2, cp_degree=2, zero_stage=3)
    assert (tmp_path / "log").read_text().count("Lfm2DecoderLayer needs whole rows") == 1


def linear_bias(by_head, module, query, key, value, attention_mask, scaling, **kwargs):
    key, value = (repeat_kv(x, module.num_key_value_groups) for x in (key, value))
    slopes = torch.arange(query.shape[1]).view(-1, 1, 1) * by_head * module.layer_idx + 1
    scores = query @ key.mT * scaling + slopes * (torch.arange(key.shape[2]) - 8).relu() / key.shape[2]
    scores = scores if attention_mask is None else scores + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


@pytest.mark.parametrize("by_head", [False, True])
def test_a_scripts_own_kernel_gets_a_share_of_the_heads_only_if_that_is_right(by_head, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", lambda *a, **k: linear_bias(by_head, *a, **k))
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "own", eager_mask)
    after = (lambda trainer: None) if by_head else predictions_of_split_layers
    job = Job(config=SHALLOW | dict(attn_implementation="own"), args=SHORT, after=after)
    assert_trains_like_stock(job, 2, cp_degree=2)


class OwnLoss(Trainer):
    """It reads the logits and a hidden state, perturbs the embeddings by their gradient, and clips one weight's."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        embeddings = self.model.get_input_embeddings()(inputs["input_ids"])
        given = dict(attention_mask=inputs["attention_mask"], labels=inputs["labels"])
        (direction,) = torch.autograd.grad(model(inputs_embeds=embeddings, **given).loss, embeddings)
        output = model(inputs_embeds=embeddings + direction, output_hidden_states=True, **given)
        logits = output.logits[:, :-1].transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:], label_smoothing=0.1)
        return loss + output.hidden_states[1].mean(1).square().mean()


def clip_one_gradient(model):
    model.model.norm.weight.register_hook(lambda grad: grad.clamp(-0.005, 0.005))
    return model


def test_a_scripts_own_loss_and_hooks_see_whole_rows():
    assert_trains_like_stock(Job(config=SHALLOW, args=SHORT, trainer=OwnLoss, edit=clip_one_gradient), 2, cp_degree=2)


def test_a_hook_that_reads_the_tokens_on_one_rank_is_refused():
    def watch(model):
        def log(module, args, output):
            if torch.distributed.get_rank() == 0:
                output.std().item()

        model.model.layers[0].mlp.register_forward_hook(log)
        return model

    assert_fails_everywhere(Job(config=SHALLOW, edit=watch), 2, "went different ways", "on every rank", cp_degree=2)


def test_memory_grows_with_the_length_and_not_with_its_square(tmp_path, monkeypatch):
    monkeypatch.undo()

    def peak(length):
        rows = token_rows(1, lengths=(length, length + 1)) + token_rows(1, lengths=(length // 2, length))
        config = DECODER | dict(num_hidden_layers=1, sliding_window=300, max_position_embeddings=length)
        job = Job("mistral", config, args=dict(max_steps=1, gradient_accumulation_steps=1), rows=rows)
        train(job, 2, dict(cp_degree=2, device_memory=10**9), tmp_path)
        return max(
            rank["peak_device_bytes"] for rank in json.loads((tmp_path / "colo_memory.json").read_text())["ranks"]
        )

    assert peak(4400) < 4.2 * peak(1100)
