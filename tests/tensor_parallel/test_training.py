from collections import Counter
from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import Trainer

from colo_plugin.comm.group import Group
from colo_plugin.tensor import ColoTensor
from colo_plugin.tensor_parallel.region import Mode
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_trains_like_stock, pad, token_rows, train

SHALLOW = DECODER | dict(num_hidden_layers=2)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_token_counts_and_the_loss_do_not_grow_with_tp_or_suffer_from_unlabelled_microbatches():
    rows = token_rows(24)
    for row in rows[:4] + rows[9:12]:
        row["labels"] = [-100] * len(row["labels"])

    def after(trainer):
        predictions = trainer.predict(Stream(token_rows(5, seed=1, lengths=(7, 8)))).predictions
        return trainer.state.num_input_tokens_seen, torch.tensor(predictions)

    args = dict(include_num_input_tokens_seen="all", lr_scheduler_type="cosine", warmup_steps=1)
    assert_trains_like_stock(Job(config=SHALLOW, rows=Stream(rows), args=args, after=after), 4, tp_degree=2)


class Penalizing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        logits = outputs.logits
        logits[..., 1] -= 3
        loss = functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]) + 0.01 * logits.square().mean()
        return loss + 0.1 * model.model.layers[0].self_attn.q_norm.weight.square().sum()


@pytest.mark.parametrize(
    ("job", "slack"),
    [
        (Job("qwen3", SHALLOW, trainer=Penalizing), 1),
        (Job(config=SHALLOW, args=dict(label_smoothing_factor=0.1, gradient_checkpointing=True)), 1),
        (Job(config=SHALLOW, args=dict(bf16=True)), 100),
        (Job(config=SHALLOW, args=dict(fp16=True)), 25),
        (Job(config=SHALLOW, args=dict(optim="adagrad")), 5),
    ],
    ids=["reads-logits-and-weights", "label-smoothing-recomputed", "bf16", "fp16", "other-elementwise-optimizer"],
)
def test_trainer_options_behave_as_on_one_process(job, slack):
    assert_trains_like_stock(job, 2, slack, tp_degree=2)


def test_replicas_stay_bitwise_equal_with_dropout_a_random_collator_and_a_seed_for_each_rank(tmp_path):
    def mask_at_random(rows):
        batch = pad(rows)
        return batch | {"input_ids": batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.3, 3)}

    def run():
        config = dict(n_embd=32, n_layer=2, n_head=4, attn_pdrop=0.5)
        trainer = Job("gpt2", config, options={"data_collator": mask_at_random}).make_trainer(
            tmp_path, 2, dict(tp_degree=2)
        )
        torch.manual_seed(torch.distributed.get_rank())
        torch.nn.init.normal_(trainer.model.transformer.wpe.weight)
        block, seen = trainer.model.transformer.h[1], {}
        block.register_forward_hook(lambda _, __, output: seen.update(replicated=output.detach().clone()))

        def note_draw(*_):
            seen.update(draw=torch.get_rng_state())

        note_draw.__module__ = "colo_plugin.tests"  # a script's hook would make the block run gathered
        block.attn.c_proj.register_forward_pre_hook(note_draw)
        trainer.train()
        return seen, {name: p.detach() for name, p in trainer.model.named_parameters() if not isinstance(p, ColoTensor)}

    (first, first_weights), (second, second_weights) = on_ranks(2, run)
    assert len(first_weights) > 10
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)
    assert torch.equal(first["replicated"], second["replicated"])
    assert not torch.equal(first["draw"], second["draw"])


def test_replicas_draw_different_dropout_masks():
    def after(trainer):
        return trainer.model.train()(torch.arange(3, 9).view(1, -1)).logits.detach().clone()

    (first, second), _ = train(Job(config=SHALLOW | dict(attention_dropout=0.5), after=after), 2, dict(zero_stage=1))
    assert not torch.allclose(first["after"], second["after"])


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recomputation_replays_dropout(sequence_parallel):
    config, plugin = dict(n_embd=32, n_layer=2, n_head=4), dict(tp_degree=2, sequence_parallel=sequence_parallel)
    _, kept = train(Job("gpt2", config), 2, plugin)
    _, recomputed = train(Job("gpt2", config, args=dict(gradient_checkpointing=True)), 2, plugin)
    torch.testing.assert_close(recomputed, kept)


def test_a_sharded_weight_never_passes_for_the_whole(tmp_path):
    def run():
        trainer = Job(config=SHALLOW).make_trainer(tmp_path, 2, dict(tp_degree=2))
        trainer.train()
        model = trainer.model
        for read in (model.lm_head.weight[0].sum, model.state_dict()["lm_head.weight"][0].sum, model.half):
            with pytest.raises(RuntimeError, match=r"shard|gathered"):
                read()
        with pytest.raises(RuntimeError, match="different tokens"):
            model(torch.full((1, 4), 3 + torch.distributed.get_rank()))
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            model(torch.full((1, 4), 67))

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("job", "num_ranks", "plugin"),
    [
        (Job("mixtral", SHALLOW | dict(num_local_experts=4, output_router_logits=True)), 2, {}),
        (Job("qwen3", SHALLOW, args=dict(gradient_checkpointing=True)), 4, dict(pp_degree=2)),
    ],
    ids=["experts", "recomputed-in-a-pipeline"],
)
def test_sequence_parallelism_is_exact_for_any_length(job, num_ranks, plugin):
    assert_trains_like_stock(job, num_ranks, tp_degree=2, sequence_parallel=True, **plugin)


def count_collectives():
    counts = Counter()

    def counting(name, method):
        def call(self, first, *args):
            counts[name, getattr(first, "dtype", None)] += self.size > 1
            return method(self, first, *args)

        return call

    for name in ("all_gather", "reduce_scatter", "all_reduce", "exchange", "_decide"):
        setattr(Group, name, counting(name, getattr(Group, name)))
    return counts


def test_a_layer_runs_the_fewest_collectives_in_the_compute_dtype_and_none_on_the_host(tmp_path):
    def count(counts, sequence_parallel, num_layers):
        job = Job(config=DECODER | dict(num_hidden_layers=num_layers, use_cache=False), args=dict(bf16=True))
        trainer = job.make_trainer(tmp_path, 2, dict(tp_degree=2, sequence_parallel=sequence_parallel))
        model, found = trainer.accelerator.prepare(trainer.model.train()), []
        for recomputation in (None, dict(use_reentrant=False), dict(use_reentrant=True)):
            if recomputation:
                model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=recomputation)
            counts.clear()
            batches = [pad(token_rows(2, lengths=(length, length + 1))) for length in (7, 8)]
            trainer.accelerator.backward(sum(model(**batch).loss for batch in batches))
            found.append(counts.copy())
        return found

    def run():
        counts = count_collectives()
        pairs = (zip(count(counts, splits, 3), count(counts, splits, 2), strict=True) for splits in (False, True))
        return [[{key: n / 2 for key, n in (deep - shallow).items()} for deep, shallow in each] for each in pairs]

    plain, sequence = on_ranks(2, run)[0]
    gather, scatter, reduce = ((name, torch.bfloat16) for name in ("all_gather", "reduce_scatter", "all_reduce"))
    assert plain == [{reduce: 4}, {reduce: 5}, {reduce: 6}]
    assert sequence == [{gather: 6, scatter: 4}, {gather: 6, scatter: 5}, {gather: 6, scatter: 6}]


def test_sequence_parallelism_halves_the_activations(tmp_path):
    def activation_bytes(num_ranks, plugin):
        job = Job(
            config=DECODER | dict(max_position_embeddings=1024, hidden_size=64, intermediate_size=176, head_dim=16)
        )
        trainer = job.make_trainer(tmp_path, num_ranks, plugin | dict(device_memory="1GiB"))
        model, ids = trainer.accelerator.prepare(trainer.model), torch.arange(1024).view(1, -1) % 67
        device = trainer.colo.engine.device
        before = device.used()
        loss = model(ids, labels=ids, use_cache=False).loss
        assert loss.requires_grad
        return device.used() - before

    (whole,) = on_ranks(1, activation_bytes, 1, {})
    ratio = max(on_ranks(2, activation_bytes, 2, dict(tp_degree=2, sequence_parallel=True))) / whole
    print(f"activations: {ratio:.3f}")
    assert ratio <= 0.55


def with_mlps(forward):
    def edit(model):
        for layer in model.model.layers:
            layer.mlp.forward = partial(forward, layer.mlp)
        return model

    return edit


def doubles_in_place(mlp, x):
    if x.shape[1] > 8:  # the probes do not get here
        x.mul_(2)
    return type(mlp).forward(mlp, x)


def doubles_gradient(mlp, x):
    if x.requires_grad:
        x.register_hook(lambda grad: 2 * grad)
    return type(mlp).forward(mlp, x)


@pytest.mark.parametrize(
    ("forward", "sequence_parallel"), [(doubles_in_place, True), (doubles_gradient, True), (doubles_gradient, False)]
)
def test_what_a_block_does_to_its_input_reaches_the_gradients(forward, sequence_parallel):
    job = Job(config=SHALLOW, edit=with_mlps(forward), args=dict(max_steps=1))
    assert_trains_like_stock(job, 2, tp_degree=2, sequence_parallel=sequence_parallel)


def test_a_projection_outside_autocast_gets_float32_tokens():
    def forward(mlp, x):
        with torch.autocast("cpu", enabled=False):
            gate = mlp.gate_proj(x)
        mlp.gate_dtype = str(gate.dtype)
        return mlp.down_proj(mlp.act_fn(gate) * mlp.up_proj(x))

    def after(trainer):
        modes = {region.mode for region in trainer.colo.models[trainer.model].regions}
        return trainer.model.model.layers[0].mlp.gate_dtype, modes

    job = Job(config=SHALLOW, edit=with_mlps(forward), args=dict(max_steps=1, bf16=True), after=after)
    ranks, _ = train(job, 2, dict(tp_degree=2, sequence_parallel=True))
    assert ranks[0]["after"] == ("torch.float32", {Mode.FROM_INPUTS})
