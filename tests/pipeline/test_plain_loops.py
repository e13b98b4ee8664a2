"""Loops that call `backward` after each microbatch, against the same loop under a stock Accelerator in one process."""

import functools
import gc
import logging
import tempfile
import weakref
from logging.handlers import BufferingHandler

import pytest
import torch
from accelerate import Accelerator
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import Trainer

from colo_plugin import ColoPlugin
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, pad, saved_weights, starting_weights, token_rows

JOB = Job(config=DECODER | dict(tie_word_embeddings=True))
BATCH = pad(token_rows(2))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x / x.numel()


def own_loss_on_edited_logits(model, batch, backward):
    logits = model(batch["input_ids"]).logits
    logits[:, 0] /= 2
    return functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1)


def custom_function_of_logits(model, batch, backward):
    return Square.apply(model(batch["input_ids"]).logits)


def two_passes_and_two_unused(model, batch, backward):
    model(**batch)
    first, kept = model(**batch, output_hidden_states=True), model(**batch)
    with torch.no_grad():
        weight = model(**batch).loss + kept.loss
    return first.loss * model(batch["input_ids"][:, :4]).logits.std() + weight * first.hidden_states[1].square().mean()


def two_backward_passes(model, batch, backward):
    first, second = model(**batch), model(batch["input_ids"][:, :3])
    backward(first.loss, retain_graph=True)
    backward(second.logits.square().mean())
    return first.logits.square().mean()


def embedding_and_head_called_apart(model, batch, backward):
    embeddings = model.get_input_embeddings()(batch["input_ids"]) * 2
    return model.lm_head(model.model.norm(model.model(inputs_embeds=embeddings).last_hidden_state)).square().mean()


LOSSES = [
    lambda model, batch, backward: model(**batch).loss,
    own_loss_on_edited_logits,
    custom_function_of_logits,
    two_passes_and_two_unused,
    two_backward_passes,
    embedding_and_head_called_apart,
]


def prepare(plugin, model, **options):
    accelerator = Accelerator(cpu=True, **options, **({} if plugin is None else {"plugins": [ColoPlugin(**plugin)]}))
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))


def run_loop(num_ranks, plugin):
    """One step of two microbatches for each loss."""

    def run(folder):
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        dp = num_ranks // (plugin or {}).get("tp_degree", 1) // (plugin or {}).get("pp_degree", 1)
        accelerator, model, optimizer = prepare(plugin, JOB.model(), gradient_accumulation_steps=2 // dp)
        losses, norms = [], []
        for batch in accelerator.prepare(DataLoader(JOB.rows, batch_size=2, collate_fn=pad)):
            with accelerator.accumulate(model):
                accelerator.backward(loss := LOSSES[len(norms)](model, batch, accelerator.backward))
                losses += accelerator.gather(loss.detach().view(1))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.unwrap_model(model).save_pretrained(folder)
        return (losses, norms), sum("pipeline_step" in record.getMessage() for record in log.buffer)

    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(num_ranks, run, folder), saved_weights(folder)


@functools.cache
def stock_loop():
    ((seen, _),), weights = run_loop(1, None)
    return seen, weights, starting_weights(JOB)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [(4, dict(pp_degree=2, zero_stage=2, schedule="interleaved")), (4, dict(pp_degree=2, tp_degree=2))],
    ids=["interleaved-zero2", "tp"],
)
def test_every_rank_sees_the_true_loss_and_takes_the_same_steps_after_one_warning(num_ranks, plugin):
    seen, want, start = stock_loop()
    ranks, got = run_loop(num_ranks, plugin)
    torch.testing.assert_close([rank for rank, _ in ranks], [seen] * num_ranks, rtol=2e-4, atol=1e-6)
    assert [num_warnings for _, num_warnings in ranks] == [1, 0, 0, 0]
    assert_same_updates(start, got, want)


def test_a_training_step_that_never_calls_the_stock_one_trains_alike():
    class OwnStep(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    Oracle(Job(trainer=OwnStep, args=dict(gradient_checkpointing=True))).check(3, pp_degree=3)


def test_fp16_scales_the_gradients_of_every_stage():
    def run(plugin):
        accelerator, model, _ = prepare(plugin, JOB.model().half() if plugin else JOB.model())
        if plugin:
            accelerator.colo.engine.gradients.loss_scale.scale = 256.0
        accelerator.backward(model(**BATCH).loss)
        return accelerator.clip_grad_norm_(model.parameters(), 1.0)

    torch.testing.assert_close(on_ranks(2, run, dict(pp_degree=2)), on_ranks(1, run, None) * 2, rtol=1e-2, atol=0)


def test_unused_passes_are_freed_and_what_cannot_work_is_named_on_every_rank():
    def run():
        accelerator, model, optimizer = prepare(dict(pp_degree=2, pp_cuts=[2]), Job().model())
        seen = []
        for layer in model.model.layers:
            layer.mlp.down_proj.register_forward_hook(lambda _, args, output: seen.append(args[0]))
        model(**BATCH)
        activation = weakref.ref(seen.pop().untyped_storage())
        seen.clear()
        gc.disable()
        output = model(**BATCH, output_hidden_states=True)
        assert activation() is None
        with pytest.raises(ValueError, match=r"value from layer \d.*pipeline"):
            accelerator.backward(output.loss + seen[0].mean())
        with pytest.raises(ValueError, match="from one pass"):
            model(inputs_embeds=output.hidden_states[-1])
        with pytest.raises(ValueError, match=r"accelerator\.backward"):
            output.loss.backward()
        with pytest.raises(RuntimeError, match="weight_decay"):
            accelerator.backward(model(**BATCH).loss + model.lm_head.weight.norm())
        accelerator.backward(output.loss + seen[0].mean().detach())
        with pytest.raises(RuntimeError, match="retain_graph"):
            accelerator.backward(output.loss)
        optimizer.step()
        with pytest.raises(RuntimeError, match="before the optimizer's step"):
            output.logits.sum()

    on_ranks(2, run)


def test_a_bare_backward_pass_trains_alike_unless_fp16_has_scaled_others():
    def run(plugin, is_half=False):
        accelerator, model, optimizer = prepare(plugin, JOB.model().half() if is_half else JOB.model())
        losses = []
        for _ in range(3):
            if is_half:
                accelerator.backward(model(**BATCH).loss)
                with pytest.raises(ValueError, match=r"accelerator\.backward"):
                    model(**BATCH).loss.backward()
                return None
            for loss in [model(**BATCH).loss, model(**BATCH).logits.square().mean()]:
                loss.backward()
                losses.append(loss.detach())
            assert model.model.norm.weight.grad is not None
            optimizer.step()
            optimizer.zero_grad()
        return losses

    got = on_ranks(2, run, dict(zero_stage=3))
    torch.testing.assert_close(got, on_ranks(1, run, None) * 2, rtol=2e-4, atol=1e-6)
    on_ranks(1, run, dict(zero_stage=0), is_half=True)
