"""In 16 bits, the plugin differs from the stock Trainer only by rounding."""

import pytest
import torch

from tests.cuda.jobs import SHALLOW, GpuJob, check
from tests.oracle import Oracle
from tests.training import train

pytestmark = pytest.mark.cuda


def computing_in(dtype, weights=torch.float32, config=SHALLOW, **args):
    """The tolerances would also pass a run in fp32, so each rank checks what its last microbatch was computed in."""
    seen = []

    def edit(model):
        for layer in model.model.layers:
            layer.mlp.act_fn.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
        return model.to(weights)

    def after(trainer):
        assert seen[-1] == dtype

    return Oracle(GpuJob(config=config, args=args, edit=edit, after=after))


BF16 = computing_in(torch.bfloat16, bf16=True, max_steps=2)
FP16 = computing_in(torch.float16, fp16=True, max_steps=2)
# The stock Trainer has no fp32 masters, so it is an oracle only for updates that are large beside bf16's rounding.
LARGE_STEPS = dict(bf16=True, learning_rate=0.1, weight_decay=0.0)
BF16_WEIGHTS = computing_in(torch.bfloat16, torch.bfloat16, max_steps=2, **LARGE_STEPS)
# Deep and loud enough that the order of a sum in bf16 shows in the logits, as it does in a trained model's.
SENSITIVE = dict(
    hidden_size=72,
    intermediate_size=160,
    num_hidden_layers=16,
    num_attention_heads=4,
    num_key_value_heads=4,
    head_dim=16,
    initializer_range=0.12,
)
ONE_GPU = pytest.param(1, dict(placement="cpu"), id="offloaded")
ZERO3 = pytest.param(2, dict(zero_stage=3), id="zero3")
ZERO2 = pytest.param(2, dict(zero_stage=2), id="zero2")
PIPELINE = pytest.param(2, dict(pp_degree=2), id="pp")
SEQUENCE = pytest.param(2, dict(tp_degree=2, sequence_parallel=True), id="sequence")


@pytest.mark.parametrize(("num_ranks", "plugin"), [ONE_GPU, ZERO3, SEQUENCE])
def test_bf16_autocast(num_ranks, plugin):
    check(BF16, num_ranks, slack=50, **plugin)


@pytest.mark.parametrize(("num_ranks", "plugin"), [ONE_GPU, ZERO3, PIPELINE])
def test_bf16_weights(num_ranks, plugin):
    check(BF16_WEIGHTS, num_ranks, slack=100, **plugin)


@pytest.mark.parametrize(("num_ranks", "plugin"), [ONE_GPU, ZERO2, PIPELINE])
def test_fp16_with_a_loss_scale(num_ranks, plugin):
    check(FP16, num_ranks, slack=10, **plugin)


def test_sequence_parallelism_in_bf16_on_four_ranks():
    """NCCL rounds a sum at every hop, in an order that differs between an all-reduce and a reduce-scatter."""
    one_microbatch = dict(max_steps=1, gradient_accumulation_steps=1)
    oracle = computing_in(torch.bfloat16, torch.bfloat16, SENSITIVE, **LARGE_STEPS, **one_microbatch)
    check(oracle, 4, slack=200, tp_degree=4, sequence_parallel=True)


def test_the_residual_stream_stays_in_float32_as_under_stock_autocast():
    def after(trainer):
        seen = set()
        for layer in trainer.model.model.layers:
            layer.register_forward_pre_hook(lambda module, args: seen.add(args[0].dtype))
        with torch.no_grad():
            trainer.model(input_ids=torch.arange(3, 9, device="cuda").view(1, -1), use_cache=False)
        return seen

    ranks, _ = train(GpuJob(args=dict(bf16=True, max_steps=1), after=after), 1, dict(placement="cpu"))
    assert ranks[0]["after"] == {torch.float32}
