"""Compiled layers in every layout, and on other families. Each graph takes seconds, so run these with `-m slow`."""

import os
from functools import partial

import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.adapters import import_peft_fully
from tests.compiled.jobs import (
    COMPILE,
    EQUAL_ROWS,
    RECOMPUTE,
    SHALLOW,
    PatientJob,
    assert_all_compiled,
    assert_compiled_like_stock,
    compile_report,
)
from tests.training import DECODER, token_rows, train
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


def checkpoint_calls(model):
    """Outside the layer's forward, and so outside its graph, as in older releases of transformers."""

    def call(inner, *args, **kwargs):
        return checkpoint(inner, *args, use_reentrant=False, **kwargs)

    for layer in model.model.layers:
        layer._call_impl = partial(call, layer._call_impl)
    return model


def generated(trainer):
    prompt = torch.arange(3, 9).view(1, -1)
    return predictions(trainer), trainer.model.generate(prompt, max_new_tokens=4, do_sample=False)


def job_of(family="llama", config=SHALLOW, rows=EQUAL_ROWS, **options):
    return PatientJob(family, config, rows=rows, **options)


UNEQUAL = dict(rows=token_rows(24))
REENTRANT = RECOMPUTE | dict(gradient_checkpointing_kwargs=dict(use_reentrant=True))
THREE_HEADS = SHALLOW | dict(num_attention_heads=3, num_key_value_heads=1)
CASES = {
    "zero1-evaluated": (job_of(after=generated, **UNEQUAL), 2, dict(zero_stage=1)),
    "zero2-reentrant": (job_of(args=REENTRANT), 2, dict(zero_stage=2)),
    "zero3-bf16": (job_of(args=BF16), 2, ZERO3),
    "zero3-fused": (job_of(args=RECOMPUTE, after=generated), 2, ZERO3 | dict(fused_kernels=True)),
    "zero3-checkpointed-calls": (job_of(edit=checkpoint_calls, args=BF16), 2, ZERO3),
    "zero3-lora": (job_of(edit=with_lora), 2, ZERO3),
    "offloaded-gemma": (job_of("gemma3_text"), 1, dict(placement="cpu")),
    "offloaded-experts": (job_of("mixtral", EXPERTS, args=RECOMPUTE), 1, dict(placement="cpu")),
    "tp-evaluated": (job_of("qwen3", after=generated), 2, TP),
    "tp-bf16-recomputed": (job_of("qwen2", args=BF16 | RECOMPUTE), 2, TP),
    "tp-lora": (job_of(edit=with_lora, args=RECOMPUTE), 2, TP),
    "tp-experts": (job_of("mixtral", EXPERTS), 2, TP),
    "tp-gpt2": (job_of("gpt2", GPT2), 2, TP),
    "tp-phi3": (job_of("phi3"), 2, TP),
    "tp-uneven-heads": (job_of(config=THREE_HEADS), 2, TP),
    "sequence-evaluated": (job_of("qwen3", after=generated, **UNEQUAL), 2, SEQUENCE),
    "sequence-bf16-recomputed": (job_of("qwen2", args=BF16 | RECOMPUTE), 2, SEQUENCE),
    "sequence-checkpointed-calls": (job_of(edit=checkpoint_calls, **UNEQUAL), 2, SEQUENCE),
    "sequence-lora": (job_of(edit=with_lora), 2, SEQUENCE),
    "sequence-experts": (job_of("mixtral", EXPERTS), 2, SEQUENCE),
    "sequence-gpt2": (job_of("gpt2", GPT2), 2, SEQUENCE),
    "sequence-zero3-short-rows": (job_of(rows=token_rows(24, lengths=(3, 4))), 4, SEQUENCE | ZERO3),
    "sequence-pp": (job_of(config=DECODER, args=RECOMPUTE), 4, SEQUENCE | dict(pp_degree=2)),
    "pp-evaluated": (job_of(config=DECODER, after=generated), 2, dict(pp_degree=2, schedule="1f1b")),
    "pp-zero-bubble": (job_of(config=DECODER), 2, dict(pp_degree=2, schedule="zero-bubble")),
    "pp-interleaved": (job_of(config=DECODER, args=RECOMPUTE), 2, dict(pp_degree=2, schedule="interleaved")),
    "pp-experts": (job_of("mixtral", EXPERTS), 2, dict(pp_degree=2)),
}


@pytest.fixture(scope="module", autouse=True)
def _peft():
    import_peft_fully()


@pytest.mark.parametrize(("job", "num_ranks", "plugin"), CASES.values(), ids=CASES)
def test_compiled_layers_train_like_stock(job, num_ranks, plugin):
    reports = assert_compiled_like_stock(job, num_ranks, 100 if job.args.get("bf16") else 1, **plugin)
    assert_all_compiled(reports, most_graphs=5)


@pytest.mark.parametrize("plugin", [TP, SEQUENCE], ids=["tp", "sequence"])
def test_recomputation_replays_dropout(plugin):
    def after(trainer):
        assert_all_compiled([compile_report(trainer.model)], most_graphs=2)

    def job(args):
        return job_of(args=COMPILE | args, edit=partial(with_lora, lora_dropout=0.3), after=after)

    _, kept = train(job({}), 2, plugin)
    _, recomputed = train(job(RECOMPUTE), 2, plugin)
    torch.testing.assert_close(recomputed, kept)


def test_a_hook_in_one_layer_of_one_rank_leaves_the_updates_as_they_are():
    def watch(model):
        if os.environ["RANK"] == "0":
            model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
        return model

    for _, reasons in assert_compiled_like_stock(job_of(), 2, ask=watch, **TP):
        assert reasons and all("hook" in reason for reason in reasons)


def test_a_trainer_takes_a_compiled_model():
    def evaluated(trainer):
        return trainer.evaluate(EQUAL_ROWS[:4])["eval_loss"]

    ask = partial(torch.compile, backend="aot_eager")
    assert_all_compiled(assert_compiled_like_stock(job_of(after=evaluated), 2, args={}, ask=ask, **ZERO3), 2)


@pytest.mark.parametrize(
    ("job", "slack", "cause"),
    [
        (job_of(edit=partial(with_lora, use_dora=True)), 1, "does not call that linear layer"),
        (job_of("mixtral", EXPERTS, args=BF16), 300, "a whole copy"),
    ],
    ids=["dora", "cast-experts"],
)
def test_a_layer_that_would_pin_its_weights_runs_uncompiled(job, slack, cause):
    ((_, reasons),) = assert_compiled_like_stock(job, 1, slack, placement="cpu")
    assert len(reasons) == 1 and cause in reasons[0]
