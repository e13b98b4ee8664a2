import functools

import peft
import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback

from colo_plugin import ColoPlugin
from tests.oracle import Oracle, each_layout
from tests.ranks import RanksFailed, on_ranks
from tests.training import Job, train

PROMPTS = dict(
    input_ids=torch.tensor([[0, 0, 5, 9, 31], [8, 60, 4, 17, 22]]),
    attention_mask=torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]),
)


def greedy(model, **options):
    return model.generate(**PROMPTS, **dict(max_new_tokens=5, do_sample=False) | options)


class Sampler(TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, model, **_):
        self.samples.append(greedy(model, use_cache=not args.gradient_checkpointing))  # recomputation drops a cache


def sampling_trainer(**options):
    return Trainer(**options, callbacks=[Sampler()])


def samples(trainer):
    model = trainer.model.eval()
    scored = greedy(model, return_dict_in_generate=True, output_scores=True)
    return (
        trainer.pop_callback(Sampler).samples,
        scored.sequences,
        scored.scores[0].softmax(-1),
        greedy(model, num_beams=2),
    )


def with_lora(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


FULL = Oracle(Job(trainer=sampling_trainer, after=samples))
LORA = Oracle(Job(trainer=sampling_trainer, after=samples, edit=with_lora, args=dict(gradient_checkpointing=True)))


@each_layout()
def test_greedy_tokens_during_and_after_training_equal_one_process(num_ranks, plugin):
    FULL.check(num_ranks, **plugin)


@pytest.mark.parametrize("plugin", [dict(pp_degree=2, schedule="interleaved"), dict(zero_stage=3)], ids=str)
def test_a_peft_model_with_recomputation_generates_alike(plugin):
    LORA.check(2, **plugin)


def prepared(plugin):
    return Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)]).prepare(Job().model()).eval()


@functools.cache
def stock_tokens(length):
    return on_ranks(1, lambda: greedy(Job().model().eval(), max_new_tokens=length, eos_token_id=None))[0]


@pytest.mark.parametrize("tp", [1, 2])
def test_replicas_that_end_at_different_times_finish_together_under_zero3(tp):
    def run():
        model = prepared(dict(tp_degree=tp, zero_stage=3))
        lengths = (1, 7) if torch.distributed.get_rank() // tp else (7, 1)
        return {length: greedy(model, max_new_tokens=length, eos_token_id=None) for length in lengths}

    torch.testing.assert_close(on_ranks(2 * tp, run), [{1: stock_tokens(1), 7: stock_tokens(7)}] * 2 * tp)


@each_layout("tp", "pp")
def test_the_ranks_of_a_replica_sample_like_one_process_whatever_their_seeds(num_ranks, plugin):
    def run():
        model = prepared(plugin)
        torch.manual_seed(torch.distributed.get_rank())
        with pytest.raises(ValueError, match="max_new_tokens"):
            greedy(model, max_time=1.0)
        with pytest.raises(RuntimeError, match="same prompt"):
            model.generate(PROMPTS["input_ids"][:, torch.distributed.get_rank() :], max_new_tokens=2)
        return sample(model)

    def sample(model):
        before = torch.get_rng_state()
        greedy(model)
        assert torch.equal(torch.get_rng_state(), before)
        return [greedy(model, do_sample=True) for _ in range(2)]

    def on_stock():
        model = Job().model().eval()
        torch.manual_seed(0)
        return sample(model)

    torch.testing.assert_close(on_ranks(num_ranks, run), on_ranks(1, on_stock) * 2)


@each_layout("tp", "zero3")
def test_generating_on_the_main_process_alone_gets_a_message(num_ranks, plugin):
    def run():
        model = prepared(plugin)
        if torch.distributed.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"generate.*every rank"):
                greedy(model)
        else:
            with pytest.raises(RuntimeError, match="every rank"):
                model.save_pretrained("never-written")

    on_ranks(num_ranks, run)


def test_generating_inside_a_pipelined_step_gets_a_message():
    class Online(Trainer):
        def compute_loss(self, model, inputs, **options):
            greedy(model)

    with pytest.raises(RanksFailed, match="between steps"):
        train(Job(trainer=Online), 2, dict(pp_degree=2))
