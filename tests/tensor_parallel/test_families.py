"""Each family trains like the stock Trainer, and on the fast path, since the gathered one would be exact too."""

import pytest
import torch
from transformers import AttentionInterface

from colo_plugin.tensor_parallel.region import Mode
from tests.training import DECODER, Job, assert_trains_like_stock, token_rows

SMALL = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=6, initializer_range=0.1)
SHALLOW = DECODER | dict(num_hidden_layers=2)
NO_DROPOUT = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
FAMILIES = {
    "uneven-heads-tied": Job(
        "llama",
        SHALLOW
        | dict(
            num_attention_heads=6, num_key_value_heads=3, tie_word_embeddings=True, attention_bias=True, mlp_bias=True
        ),
    ),
    "qk-norms-one-kv-head": Job("qwen3", SHALLOW | dict(num_key_value_heads=1)),
    "fused-weights": Job("phi3", SHALLOW),
    "capped-logits": Job("gemma2", SHALLOW | dict(final_logit_softcapping=2.0)),
    "experts": Job("mixtral", SHALLOW | EXPERTS | dict(output_router_logits=True)),
    "gpt2": Job("gpt2", SMALL | dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)),
    "mpt": Job("mpt", SMALL),
    "opt": Job("opt", SMALL | dict(ffn_dim=64, word_embed_proj_dim=48, dropout=0.0)),
    "falcon": Job("falcon", SMALL),
    "bloom": Job("bloom", SMALL),
    "bert": Job("bert", SMALL | NO_DROPOUT | dict(intermediate_size=64), "AutoModelForMaskedLM"),
    "t5": Job(
        "t5",
        dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=3, dropout_rate=0, decoder_start_token_id=0),
        "AutoModelForSeq2SeqLM",
    ),
}


def modes(trainer):
    return [region.mode for region in trainer.colo.models[trainer.model].regions] if hasattr(trainer, "colo") else None


def assert_all_local(trainer):
    found = modes(trainer)
    assert found is None or (len(found) >= 4 and Mode.GATHERED not in found), found


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_like_stock_on_local_heads(name):
    FAMILIES[name].after = assert_all_local
    assert_trains_like_stock(FAMILIES[name], 2, tp_degree=2)


def test_a_norm_over_all_heads_falls_back_to_gathering_and_stays_exact():
    def after(trainer):
        assert modes(trainer) is None or modes(trainer).count(Mode.GATHERED) == 2

    assert_trains_like_stock(Job("olmo2", SHALLOW, after=after), 2, tp_degree=2)


def test_a_users_plan_overrides_the_models_and_a_wrong_one_cannot_train_wrongly():
    def after(trainer):
        layer = trainer.model.model.layers[0]
        assert layer.mlp.up_proj.weight.shape == (80, 48)
        assert layer.mlp.gate_proj.weight.shape == ((40, 48) if hasattr(trainer, "colo") else (80, 48))

    assert_trains_like_stock(Job(config=SHALLOW, after=after), 2, tp_degree=2, tp_plan={"mlp.up_proj": "replicate"})


def test_three_ranks_share_two_kv_heads_and_predict_each_row_once_in_order():
    def predictions(trainer):
        return torch.tensor(trainer.predict(token_rows(5, seed=3, lengths=(9, 10))).predictions)

    assert_trains_like_stock(Job(config=SHALLOW, after=predictions), 3, tp_degree=3)


def test_attention_that_needs_autocast_as_flash_attention_does_is_probed_under_it():
    def attend(module, query, *args, **kwargs):
        assert torch.is_autocast_enabled("cpu")
        return AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    AttentionInterface.register("half_only", attend)
    config = DECODER | dict(attn_implementation="half_only")
    job = Job(config=config, args=dict(bf16=True), after=assert_all_local)
    assert_trains_like_stock(job, 4, slack=100, tp_degree=2, pp_degree=2)
