"""Compiled layers in every layout, and on other families. Each graph takes seconds, so run these with `-m slow`."""

import peft
import pytest
import torch

from tests.adapters import import_peft_fully
from tests.compiled.jobs import COMPILE, RECOMPUTE, SHALLOW, assert_all_compiled, assert_compiled_like_stock
from tests.training import DECODER, Job, token_rows, train
from tests.zero.jobs import predictions

pytestmark = pytest.mark.slow

TP = dict(tp_degree=2)
SEQUENCE = dict(tp_degree=2, sequence_parallel=True)
ZERO3 = dict(zero_stage=3)
BF16 = dict(bf16=True)
EXPERTS = SHALLOW | dict(num_local_experts=4, output_router_logits=True)
GPT2 = dict(n_embd=32, n_layer=2, n_head=4, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)


def with_lora(model, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def generated(trainer):
    prompt = torch.arange(3, 9).view(1, -1)
    return predictions(trainer), trainer.model.generate(prompt, max_new_tokens=4, do_sample=False)


def llama(config=SHALLOW, **options):
    return Job(config=config, **options)


CASES = {
    "zero1-evaluated": (llama(after=generated), 2, dict(zero_stage=1)),
    "zero2-reentrant": (
        llama(args=RECOMPUTE | dict(gradient_checkpointing_kwargs=dict(use_reentrant=True))),
        2,
        dict(zero_stage=2),
    ),
    "zero3-bf16": (llama(args=BF16), 2, ZERO3),
    "zero3-fused-recomputed": (llama(args=RECOMPUTE, after=generated), 2, ZERO3 | dict(fused_kernels=True)),
    "zero3-lora": (llama(edit=with_lora), 2, ZERO3),
    "zero3-experts": (Job("mixtral", EXPERTS, args=RECOMPUTE | dict(per_device_train_batch_size=2)), 1, ZERO3),
    "offloaded": (Job("gemma3_text", SHALLOW), 1, dict(placement="cpu")),
    "offloaded-experts": (Job("mixtral", EXPERTS), 1, dict(placement="cpu")),
    "tp-evaluated": (Job("qwen3", SHALLOW, after=generated), 2, TP),
    "tp-bf16-recomputed": (Job("qwen2", SHALLOW, args=BF16 | RECOMPUTE), 2, TP),
    "tp-lora": (llama(edit=with_lora, args=RECOMPUTE), 2, TP),
    "tp-experts": (Job("mixtral", EXPERTS), 2, TP),
    "tp-gpt2": (Job("gpt2", GPT2), 2, TP),
    "tp-phi3": (Job("phi3", SHALLOW), 2, TP),
    "tp-uneven-heads": (llama(SHALLOW | dict(num_attention_heads=3, num_key_value_heads=1)), 2, TP),
    "sequence-evaluated": (Job("qwen3", SHALLOW, after=generated), 2, SEQUENCE),
    "sequence-bf16-recomputed": (Job("qwen2", SHALLOW, args=BF16 | RECOMPUTE), 2, SEQUENCE),
    "sequence-lora": (llama(edit=with_lora), 2, SEQUENCE),
    "sequence-experts": (Job("mixtral", EXPERTS), 2, SEQUENCE),
    "sequence-gpt2": (Job("gpt2", GPT2), 2, SEQUENCE),
    "sequence-zero3-short-rows": (llama(rows=token_rows(24, lengths=(3, 6))), 4, SEQUENCE | ZERO3),
    "sequence-pp": (llama(DECODER, args=RECOMPUTE), 4, SEQUENCE | dict(pp_degree=2)),
    "pp-evaluated": (llama(DECODER, after=generated), 2, dict(pp_degree=2, schedule="1f1b")),
    "pp-zero-bubble": (llama(DECODER), 2, dict(pp_degree=2, schedule="zero-bubble")),
    "pp-interleaved": (llama(DECODER, args=RECOMPUTE), 2, dict(pp_degree=2, schedule="interleaved")),
    "pp-experts": (Job("mixtral", EXPERTS), 2, dict(pp_degree=2)),
}


@pytest.fixture(scope="module", autouse=True)
def _peft():
    import_peft_fully()


@pytest.mark.parametrize(("job", "num_ranks", "plugin"), CASES.values(), ids=CASES)
def test_compiled_layers_train_like_stock(job, num_ranks, plugin):
    reports = assert_compiled_like_stock(job, num_ranks, 100 if job.args.get("bf16") else 1, **plugin)
    assert_all_compiled(reports, most_graphs=8)


@pytest.mark.parametrize("plugin", [TP, SEQUENCE], ids=["tp", "sequence"])
def test_recomputation_replays_dropout(plugin):
    def job(args):
        config = GPT2 | dict(resid_pdrop=0.3)
        return Job("gpt2", config, args=COMPILE | args, edit=lambda model: with_lora(model, lora_dropout=0.3))

    _, kept = train(job({}), 2, plugin)
    _, recomputed = train(job(RECOMPUTE), 2, plugin)
    torch.testing.assert_close(recomputed, kept)
