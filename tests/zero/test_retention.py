"""Generation keeps gathered weights from token to token, as far as the device has room beside the growing cache."""

from collections import Counter
from unittest import mock

import pytest
import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin
from colo_plugin.hf.sharing import sharded_form
from colo_plugin.zero.param_shard import ParamShard
from tests.hf.test_generate import PROMPTS, with_lora
from tests.ranks import on_ranks
from tests.training import DECODER, Job

DEEP = Job(config=DECODER | dict(num_hidden_layers=8, tie_word_embeddings=True))
WEIGHT_BYTES = 4 * sum(parameter.numel() for parameter in DEEP.model().parameters())
NUM_TOKENS = 8
ZERO3 = dict(zero_stage=3)


def prepared(model, **plugin):
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)])
    return accelerator.prepare_model(model, evaluation_mode=True).eval(), accelerator.colo.engine


def generate(model, num_tokens=NUM_TOKENS, **options):
    """The tokens, and how often each chunk was gathered."""
    gathers, start_gather = Counter(), ParamShard.start_gather

    def counting(shard, dtype):
        gathers[shard] += 1
        start_gather(shard, dtype)

    with mock.patch.object(ParamShard, "start_gather", counting):
        tokens = model.generate(**PROMPTS | options, max_new_tokens=num_tokens, do_sample=False, eos_token_id=None)
    return tokens, list(gathers.values())


def stock_tokens(model, *args, **options):
    return on_ranks(1, lambda: generate(model.eval(), *args, **options)[0])[0]


@pytest.mark.parametrize(("num_ranks", "plugin"), [(2, ZERO3), (1, dict(placement="cpu"))], ids=["zero3", "cpu"])
def test_weights_that_fit_are_gathered_once_and_let_go_afterwards(num_ranks, plugin):
    def run():
        model, engine = prepared(DEEP.model(), **plugin)
        resting = engine.device.model_bytes()
        for _ in range(2):
            tokens, gathers = generate(model)
            assert len(gathers) > 8 and set(gathers) == {1}
            assert engine.device.model_bytes() == resting
        engine.store.retains_weights = False
        assert min(generate(model)[1]) >= NUM_TOKENS
        return tokens

    torch.testing.assert_close(on_ranks(num_ranks, run), [stock_tokens(DEEP.model())] * num_ranks)


@pytest.mark.parametrize(
    ("tp", "placement"), [(1, None), (1, "auto"), pytest.param(2, None, marks=pytest.mark.slow)], ids=str
)
def test_weights_that_do_not_fit_stay_in_part_within_the_budget(tp, placement):
    """The emulated device raises if it overflows."""

    def run():
        budget = int(1.4 * WEIGHT_BYTES / tp)  # the shard and the whole would take 1.5
        model, engine = prepared(DEEP.model(), **ZERO3, tp_degree=tp, placement=placement, device_memory=budget)
        ballast = None
        if torch.distributed.get_rank() == 1 and not placement:  # the ranks need not have the same room
            with engine.device.computing():
                ballast = torch.zeros(budget // 16, dtype=torch.uint8)
        tokens, gathers = generate(model)
        del ballast
        assert len(gathers) < sum(gathers) < 0.9 * NUM_TOKENS * len(gathers)
        return tokens

    torch.testing.assert_close(on_ranks(2 * tp, run), [stock_tokens(DEEP.model())] * 2 * tp)


def test_weights_make_way_for_a_growing_cache():
    options = dict(num_tokens=40, **{key: value[:, -1:].repeat(6, 1) for key, value in PROMPTS.items()})

    def run():
        model, engine = prepared(DEEP.model(), placement="cpu", device_memory=int(1.5 * WEIGHT_BYTES))
        held = []
        model.lm_head.register_forward_pre_hook(lambda *_: held.append(engine.device.model_bytes()))
        tokens, _ = generate(model, **options)
        assert max(held) >= WEIGHT_BYTES > 1.5 * held[-1]
        return tokens

    torch.testing.assert_close(on_ranks(1, run)[0], stock_tokens(DEEP.model(), **options))


def test_under_tp_generation_gathers_no_weight():
    def run():
        model, _ = prepared(with_lora(DEEP.model()), tp_degree=2)
        params = sharded_form(model).params
        before = [param.num_whole_reads for param in params]
        tokens, gathers = generate(model)
        assert not gathers and [param.num_whole_reads for param in params] == before
        return tokens

    torch.testing.assert_close(on_ranks(2, run), on_ranks(1, lambda: generate(with_lora(DEEP.model()).eval())[0]) * 2)
