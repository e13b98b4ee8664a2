"""TRL's weight sync, against a stand-in for vLLM: the same tensors as from the stock trainer, one at a time."""

from dataclasses import dataclass

import pytest
import torch
from transformers import BitsAndBytesConfig

from tests import vllm_stand_in
from tests.online_rl import Case, check


def what_vllm_got(trainer):
    return list(vllm_stand_in.received), max(vllm_stand_in.most_lent, default=0)


@dataclass(frozen=True, eq=False)
class WithVllm(Case):
    version: str = "0.32.0"  # from 0.33, TRL hands the tensors to vLLM's own transfer engine
    serves_adapters: bool = False

    def make_trainer(self, folder, replicas, plugin):
        vllm_stand_in.install(self.version, self.serves_adapters)
        trainer = super().make_trainer(folder, replicas, plugin)
        if plugin is not None:
            vllm_stand_in.count_lent[0] = lambda: len(trainer.colo.engine.store.weights.lent)
        return trainer


def case(mode, **options):
    args = dict(use_vllm=True, vllm_mode=mode, max_completion_length=3)
    return WithVllm(args=args, after=what_vllm_got, **options)


SERVER = (
    case("server"),
    case("server", lora=True, version="0.33.0"),
    case("server", lora=True, serves_adapters=True),
)
COLOCATE = (case("colocate", lora=True),)


@pytest.mark.parametrize(
    ("cases", "num_ranks", "plugin"),
    [
        pytest.param(SERVER, 2, dict(tp_degree=2), id="tp"),
        pytest.param(SERVER + COLOCATE, 2, dict(zero_stage=3), id="zero3"),
        pytest.param(SERVER + COLOCATE, 2, dict(zero_stage=1), id="zero1", marks=pytest.mark.slow),
        pytest.param(SERVER + COLOCATE, 1, dict(placement="cpu"), id="cpu", marks=pytest.mark.slow),
        pytest.param(SERVER, 4, dict(tp_degree=2, zero_stage=3), id="tp-zero3", marks=pytest.mark.slow),
    ],
)
def test_vllm_gets_the_stock_trainers_tensors_one_at_a_time(cases, num_ranks, plugin):
    got, want = check(cases, num_ranks, plugin)
    for each in cases:
        (syncs, most_lent), *others = got[each].after
        assert len(syncs) == 2
        torch.testing.assert_close(syncs, want[each].after[0][0], rtol=1e-4, atol=1e-5)
        assert most_lent <= (3 if each.lora else 1)  # a weight, and the two halves of its adapter
        assert all(len(theirs) == (2 if each in COLOCATE else 0) for theirs, _ in others)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        pytest.param(2, dict(tp_degree=2), id="tp"),
        pytest.param(2, dict(zero_stage=3), id="zero3", marks=pytest.mark.slow),
        pytest.param(1, dict(zero_stage=0), id="one", marks=pytest.mark.slow),
    ],
)
def test_a_four_bit_base_is_sent_dequantized_and_merged(num_ranks, plugin):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    qlora = case("server", lora=True, loading=dict(quantization_config=config))
    got, want = check((qlora,), num_ranks, plugin, slack=50)  # TRL casts QLoRA's adapters to bfloat16
    syncs, most_lent = got[qlora].after[0]
    torch.testing.assert_close(syncs[0], want[qlora].after[0][0][0])
    assert most_lent <= 5
