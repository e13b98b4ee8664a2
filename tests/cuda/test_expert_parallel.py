"""Expert parallelism trains on GPUs what the stock Trainer trains on one, in grouped products with one sync a layer."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cuda.gpus import virtual_gpu
from tests.cuda.jobs import GpuJob, check
from tests.expert_parallel.jobs import FIVE, starve
from tests.oracle import Oracle
from tests.training import pad, token_rows, train
from tests.zero.jobs import RECOMPUTE

pytestmark = pytest.mark.cuda
slow = pytest.mark.slow
ARGS = RECOMPUTE | dict(max_steps=2)
PLAIN = Oracle(GpuJob("qwen3_moe", FIVE, args=ARGS))
# Rounding would flip a router's close calls.
BF16 = Oracle(GpuJob("qwen3_moe", FIVE | dict(num_experts_per_tok=5), args=ARGS | dict(bf16=True)))


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        (2, dict(zero_stage=3, placement="auto", offload_activations=True)),
        pytest.param(2, dict(cp_degree=2), marks=slow),
        pytest.param(4, dict(zero_stage=3), marks=slow),
        pytest.param(4, dict(zero_stage=2, placement="cpu"), marks=slow),
        pytest.param(4, dict(tp_degree=2), marks=slow),
        pytest.param(4, dict(pp_degree=2), marks=slow),
    ],
    ids=str,
)
def test_each_layout(num_ranks, plugin):
    check(PLAIN, num_ranks, ep_degree=2, **plugin)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        (2, dict(placement="cpu")),
        pytest.param(4, dict(zero_stage=3), marks=slow),
        pytest.param(4, dict(tp_degree=2), marks=slow),
    ],
    ids=str,
)
def test_bf16_autocast(num_ranks, plugin):
    check(BF16, num_ranks, slack=50, ep_degree=2, **plugin)


@slow
def test_ranks_with_no_token_or_no_expert():
    check(Oracle(GpuJob("qwen3_moe", FIVE | dict(num_experts=3), args=ARGS, edit=starve)), 4, ep_degree=4)


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._grouped_mm.default:
            self.dtypes.append(args[1].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.skipif(not virtual_gpu, reason="only the virtual GPU counts syncs")
def test_float32_experts_multiply_in_groups_in_bf16_and_a_recomputed_layer_syncs_once():
    def count(trainer):
        model, batch = trainer.model.train(), {key: value.cuda() for key, value in pad(token_rows(2)).items()}
        with GroupedProducts() as products:
            model(**batch)
        before = virtual_gpu.run.places.copy()
        trainer.accelerator.backward(model(**batch).loss)
        places = virtual_gpu.run.places - before
        return products.dtypes, [n for place, n in places.items() if "expert" in place or "moe" in place]

    args = RECOMPUTE | dict(bf16=True, max_steps=1, gradient_accumulation_steps=1)
    ranks, _ = train(GpuJob("qwen3_moe", FIVE, args=args, after=count), 2, dict(ep_degree=2))
    assert [rank["after"] for rank in ranks] == [([torch.bfloat16] * 4, [2])] * 2
