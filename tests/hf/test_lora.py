import functools

import peft
import pytest
import torch

from colo_plugin import gather_model
from tests.oracle import Oracle, each_layout
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, pad, token_rows, train

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BATCH = pad(token_rows(2, seed=1))
TIED = DECODER | dict(tie_word_embeddings=True)
RECOMPUTE = dict(gradient_checkpointing=True)


def adapted(kind, task_type="CAUSAL_LM", **options):
    return lambda model: peft.get_peft_model(model, kind(task_type=task_type, **options))


def lora(targets=("q_proj", "o_proj", "down_proj"), **options):
    # peft's own start leaves one half of each adapter with almost no gradient.
    return adapted(peft.LoraConfig, r=4, target_modules=list(targets), init_lora_weights=False, **options)


def logits(model):
    with torch.no_grad():
        return model.eval()(**BATCH).logits


JOBS = {
    "every layer": Job(edit=lora([*LINEARS, "embed_tokens", "lm_head"]), args=RECOMPUTE),
    "modules to save": Job(config=TIED, edit=lora(modules_to_save=["embed_tokens", "lm_head", "input_layernorm"])),
    "classifier": Job(
        "gpt2",
        dict(n_embd=32, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        "AutoModelForSequenceClassification",
        rows=[row | {"labels": row["input_ids"][0] % 2} for row in token_rows(24)],
        edit=lora(["c_attn", "c_proj"], task_type="SEQ_CLS", fan_in_fan_out=True, bias="all"),
    ),
    "last layer only": Job(edit=lora(layers_to_transform=[3])),
    "dora": Job(edit=lora(use_dora=True)),
    "ia3": Job(edit=adapted(peft.IA3Config)),
    "trainable tokens": Job(edit=lora(trainable_token_indices=[5, 60])),
}


@functools.cache
def oracle(name):
    return Oracle(JOBS[name])


@each_layout()
@pytest.mark.parametrize("name", ["every layer", "modules to save"])
def test_adapters_train_like_one_process(name, num_ranks, plugin):
    oracle(name).check(num_ranks, **plugin)


@each_layout("tp", "pp")
def test_a_classifier_with_fused_projections_and_trained_biases_trains_like_one_process(num_ranks, plugin):
    oracle("classifier").check(num_ranks, **plugin)


def test_a_stage_with_no_adapter_has_nothing_to_train():
    oracle("last layer only").check(2, pp_degree=2)


@each_layout("tp", "pp", "zero3")
@pytest.mark.parametrize("name", ["dora", "ia3", "trainable tokens"])
def test_other_adapter_kinds_train_like_one_process(name, num_ranks, plugin):
    oracle(name).check(num_ranks, **plugin)


def test_the_saved_adapter_loads_and_merges_with_plain_peft(tmp_path):
    def merge_in_place(trainer):
        trained = logits(trainer.model)
        with pytest.raises(RuntimeError, match="gather_model"):
            trainer.model.merge_and_unload()
        trainer.save_model(tmp_path / "adapter")
        trainer.model = gather_model(trainer.model).merge_and_unload()
        return trained, logits(trainer.model)

    def merge_the_file():
        base = Job().model()
        return logits(base), logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload())

    job = Job(edit=lora([*LINEARS, "embed_tokens"], modules_to_save=["lm_head"], lora_dropout=0.1))

    def run():
        trainer = job.make_trainer(tmp_path, 4, dict(tp_degree=2, pp_degree=2))
        trainer.train()
        return merge_in_place(trainer)

    ranks = on_ranks(4, run)
    ((base, merged),) = on_ranks(1, merge_the_file)
    assert not torch.allclose(base, merged, atol=0.1)
    torch.testing.assert_close(ranks, [(merged, merged)] * 4, rtol=1e-3, atol=1e-3)


def test_the_frozen_base_is_sharded():
    def held_share(trainer):
        frozen = [p for p in trainer.model.parameters() if not p.requires_grad]
        return sum(p.shape.numel() for p in frozen) / sum(p.numel() for p in Job().model().parameters())

    ranks, _ = train(Job(edit=lora(), args=dict(max_steps=1), after=held_share), 2, dict(tp_degree=2))
    assert all(rank["after"] < 0.55 for rank in ranks)


def test_a_quantized_base_is_refused_on_every_rank():
    def quantized(model):
        layer = (model := lora()(model)).get_base_model().model.layers[0].mlp.up_proj
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
        return model

    assert_fails_everywhere(Job(edit=quantized), 2, "quantized", "bf16", zero_stage=3)
