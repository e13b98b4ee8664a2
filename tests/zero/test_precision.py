import pytest
import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin, gather_model
from tests.ranks import on_ranks
from tests.training import Job, pad, token_rows

JOB = Job()
LAYOUTS = pytest.mark.parametrize(
    "plugin", [dict(zero_stage=1), dict(zero_stage=3, placement="cpu", device_memory=10**7)], ids=["1", "3-cpu"]
)


def prepare(dtype, plugin, lr):
    accelerator, model = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)]), JOB.model().to(dtype)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=lr))


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_updates_too_small_for_the_models_dtype_add_up_in_fp32_masters(dtype, plugin):
    """Decay alone, by a quarter of the dtype's smallest step: without masters, no weight would ever change."""
    decay, num_steps = torch.finfo(dtype).eps / 8, 12

    def run():
        accelerator, model, optimizer = prepare(dtype, plugin, lr=1.0)
        optimizer.param_groups[0]["weight_decay"] = decay
        for _ in range(num_steps):
            accelerator.backward(model(**pad(token_rows(1))).loss * 0)
            optimizer.step()
        return gather_model(model).state_dict()

    def expected():
        weights = {name: value.to(dtype).float() for name, value in JOB.model().state_dict().items()}
        for value in list(weights.values()) * num_steps:
            value -= decay * value
        return {name: value.to(dtype) for name, value in weights.items()}

    (want,) = on_ranks(1, expected)
    for got in on_ranks(2, run):
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2)], ids=["tp", "pp"])
def test_an_overflow_in_one_part_of_the_model_skips_the_step_on_all(plugin):
    def run():
        accelerator, model, optimizer = prepare(torch.float16, plugin, lr=0.1)
        gradients, skipped = accelerator.colo.engine.gradients, []
        gradients.loss_scale.scale = 256.0
        for overflows in (True, False):
            accelerator.pipeline_step(lambda batch: model(**batch).loss, [pad(token_rows(2))] * 2)
            if overflows and torch.distributed.get_rank():
                gradients.store.gradient_of(gradients.store.slices()[-1]).fill_(torch.inf)
            optimizer.step()
            skipped.append(optimizer.step_was_skipped)
        return skipped

    assert on_ranks(2, run) == [[True, False]] * 2


@LAYOUTS
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all_even_when_clamped(plugin):
    def run(overflows):
        accelerator, model, optimizer = prepare(torch.float16, plugin, lr=0.1)
        gradients, skipped = accelerator.colo.engine.gradients, []
        gradients.loss_scale.scale = 256.0
        for overflow in overflows:
            loss = model(**pad(token_rows(2, seed=accelerator.process_index))).loss
            if overflow and accelerator.process_index == 1:
                loss = loss + model.model.norm.weight[0] * torch.inf
            accelerator.backward(loss)
            accelerator.clip_grad_value_(model.parameters(), 10.0)
            optimizer.step()
            skipped.append(optimizer.step_was_skipped)
        return skipped, gradients.loss_scale.scale, gather_model(model).state_dict()

    want = on_ranks(2, run, [False, False])[0][2]
    for skipped, scale, weights in on_ranks(2, run, [False, True, False]):
        assert (skipped, scale) == ([False, True, False], 128)
        torch.testing.assert_close(weights, want, rtol=2e-3, atol=1e-4)


def test_microbatches_after_reading_the_fp16_norm_add_at_the_same_scale():
    def run():
        accelerator, model, _ = prepare(torch.float16, dict(zero_stage=2), lr=0.1)
        accelerator.colo.engine.gradients.loss_scale.scale, norms = 256.0, []
        for _ in range(2):
            accelerator.backward(model(**pad(token_rows(2))).loss)
            norms.append(float(accelerator.clip_grad_norm_(model.parameters(), torch.inf)))
        return norms

    for first, second in on_ranks(2, run):
        assert second == pytest.approx(2 * first, rel=1e-4)
