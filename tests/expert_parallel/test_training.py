"""Under ep, every layout trains what the stock Trainer trains in one process."""

import json

import peft
import pytest
import torch

from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import model_problems
from tests.adapters import import_peft_fully
from tests.expert_parallel.jobs import FIVE, moe_job, starve
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_fails_everywhere, assert_same_updates, train
from tests.zero.jobs import RECOMPUTE, predictions

slow = pytest.mark.slow
PLAIN = Oracle(moe_job(after=predictions))
RECOMPUTING = Oracle(moe_job(args=RECOMPUTE, after=predictions))


def layout(num_ranks, marks=(), **plugin):
    plugin = dict(ep_degree=2) | plugin
    name = "-".join(f"{key.removesuffix('_degree')}={value}" for key, value in plugin.items())
    return pytest.param(num_ranks, plugin, id=f"{num_ranks}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        layout(2, cp_degree=2),
        layout(4, zero_stage=3, placement="cpu"),
        layout(4, tp_degree=2, sequence_parallel=True),
        layout(4, pp_degree=2, schedule="gpipe"),  # with every microbatch in flight
        layout(2, slow, placement="auto", device_memory=10**6),
        layout(4, slow, zero_stage=3, placement="auto", device_memory=600_000),  # too little to keep all gradients
        layout(2, slow, offload_activations=True),
        layout(4, slow, zero_stage=1),
        layout(4, slow, zero_stage=3, zero_shard_degree=2),
        layout(4, slow, cp_degree=2, ep_degree=4, zero_stage=2),
        layout(4, slow, cp_degree=4, zero_stage=3),
        layout(8, slow, cp_degree=2, zero_stage=3, zero_shard_degree=4),
        layout(8, slow, tp_degree=2, zero_stage=3),
        layout(8, slow, tp_degree=2, pp_degree=2, cp_degree=2),
    ],
)
def test_each_layout_with_recomputation(num_ranks, plugin):
    RECOMPUTING.check(num_ranks, **plugin)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        layout(2),
        layout(4, slow, zero_stage=0),
        layout(4, slow, zero_stage=3),
        layout(4, slow, pp_degree=2, schedule="zero-bubble"),
    ],
)
def test_each_layout(num_ranks, plugin):
    PLAIN.check(num_ranks, **plugin)


@pytest.mark.parametrize(("num_ranks", "plugin"), [layout(4, ep_degree=4), layout(8, slow, ep_degree=4, tp_degree=2)])
def test_a_rank_may_hold_no_expert(num_ranks, plugin):
    Oracle(moe_job(FIVE | dict(num_experts=3), RECOMPUTE)).check(num_ranks, **plugin)


def train_only(part, model):
    for name, parameter in starve(model).named_parameters():
        parameter.requires_grad_(part in name)
    return model


@pytest.mark.parametrize(
    ("part", "args", "kernel"),
    [
        ("experts", {}, "eager"),
        pytest.param("experts", RECOMPUTE, "eager", marks=slow),
        pytest.param("self_attn", RECOMPUTE, "grouped_mm", marks=slow),
        pytest.param(
            "proj", RECOMPUTE | dict(gradient_checkpointing_kwargs={"use_reentrant": True}), "eager", marks=slow
        ),
    ],
)
def test_a_rank_that_gets_no_token_joins_backward_whatever_is_frozen(part, args, kernel):
    config = FIVE | dict(num_experts=8, experts_implementation=kernel)
    Oracle(moe_job(config, args, edit=lambda model: train_only(part, model))).check(4, ep_degree=4)


def test_recomputation_keeps_the_routing_of_its_own_microbatch():
    def reroute_when_recomputed(model):
        def hook(module, args):
            is_recomputing = torch._C._current_graph_task_id() != -1
            return (args[0], torch.zeros_like(args[1]), args[2]) if is_recomputing else None

        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(hook)
        return model

    _, want, start = RECOMPUTING.run
    _, got = train(moe_job(args=RECOMPUTE, edit=reroute_when_recomputed), 2, dict(ep_degree=2))
    assert_same_updates(start, got, want)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"), [layout(2, placement="cpu"), layout(4, slow, tp_degree=2), layout(4, slow, zero_stage=3)]
)
def test_lora_on_experts(num_ranks, plugin):
    import_peft_fully()
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", target_modules="all-linear")
    Oracle(moe_job(edit=lambda model: peft.get_peft_model(model, config))).check(num_ranks, **plugin)


@slow
def test_biases_are_shared_out_with_their_experts_and_split_over_tp():
    config = DECODER | dict(num_hidden_layers=2, num_local_experts=3, num_experts_per_tok=2)
    Oracle(Job("gpt_oss", config)).check(4, ep_degree=2, tp_degree=2)


@slow
def test_float32_experts_too_narrow_for_grouped_bf16_products_train_under_autocast():
    config = FIVE | dict(moe_intermediate_size=12, num_experts_per_tok=5)
    Oracle(moe_job(config, dict(bf16=True))).check(2, slack=50, ep_degree=2)


@slow
def test_a_norm_that_the_experts_share_gets_the_gradient_of_all_their_rows():
    def add_norm(model):
        for layer in model.model.layers:
            experts = layer.mlp.experts
            experts.norm = torch.nn.RMSNorm(48)
            experts.has_post_expert_norm = True
            experts._apply_post_expert_norm = lambda rows, ids, norm=experts.norm: norm(rows)
        return model

    Oracle(moe_job(edit=add_norm)).check(4, ep_degree=2, tp_degree=2)


@slow
def test_zero3_gathers_a_tower_that_only_some_microbatches_use():
    def add_tower(model):
        def encode(module, args, output):
            return output + model.model.tower(output) if args[0][0, 0] % 2 else output

        model.model.tower = torch.nn.Linear(48, 48)
        model.model.embed_tokens.register_forward_hook(encode)
        return model

    Oracle(moe_job(args=RECOMPUTE, edit=add_tower)).check(4, ep_degree=2, zero_stage=3)


@slow
def test_a_layer_that_the_script_compiles_stays_right():
    _, want, start = PLAIN.run
    _, got = train(moe_job(args=dict(torch_compile=True, torch_compile_backend="aot_eager")), 2, dict(ep_degree=2))
    assert_same_updates(start, got, want)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((4, dict(ep_degree=2, tp_degree=2)), (2, dict(ep_degree=2))),
        pytest.param((2, dict(zero_stage=3)), (4, dict(ep_degree=2, zero_stage=3)), marks=slow),
    ],
)
def test_a_run_resumes_on_another_layout(tmp_path, first, second):
    _, want, start = PLAIN.run
    job = moe_job(args=dict(save_strategy="steps", save_steps=1))
    train(job, *first, folder=tmp_path / "first")
    _, got = train(job, *second, resume=str(tmp_path / "first" / "checkpoint-1"))
    assert_same_updates(start, got, want)


def test_the_logs_and_the_report_count_each_row_once(tmp_path):
    job = moe_job(FIVE | dict(num_experts=8), RECOMPUTE, edit=starve, after=lambda trainer: trainer.state.log_history)
    job.rows = [dict(input_ids=[5] * 6, labels=[5] * 6)] * len(job.rows)
    ranks, _ = train(job, 4, dict(ep_degree=2), tmp_path)
    report = json.loads((tmp_path / "colo_memory.json").read_text())
    assert [rank["ep_rank"] for rank in report["ranks"]] == [0, 1, 0, 1]
    assert [layer["name"] for layer in report["experts"]] == [f"model.layers.{n}.mlp.experts" for n in range(2)]
    for layer in report["experts"]:
        assert sorted(layer["rows"]) == [0] * 6 + [6 * len(job.rows)] * 2
        assert layer["rows_by_rank"] == [sum(layer["rows"][:4]), sum(layer["rows"][4:])]
    log, by_rank = ranks[0]["after"][0], report["experts"][0]["rows_by_rank"]
    assert (log["expert_imbalance"], log["experts_unused"]) == (4, 0.75)
    assert log["expert_rank_imbalance"] == 2 * max(by_rank) / sum(by_rank)


def test_a_vector_that_may_be_by_expert_or_by_feature_is_refused():
    model = Job("mixtral", DECODER | dict(num_local_experts=8, intermediate_size=8, num_hidden_layers=1)).model()
    model.model.layers[0].mlp.experts.scale = torch.nn.Parameter(torch.ones(8))
    (problem,) = model_problems(model, Settings(ep_degree=2))
    assert "cannot tell whether scale of MixtralExperts" in problem


def test_a_model_without_such_experts_is_refused_by_name():
    assert_fails_everywhere(Job(), 2, "this llama model has none", ep_degree=2)


def test_a_rank_that_skips_a_layer_stops_the_job():
    def skip_on_one_rank(model):
        block = model.model.layers[0].mlp
        forward = block.forward
        block.forward = lambda x: x if torch.distributed.get_rank() else forward(x)
        return model

    assert_fails_everywhere(moe_job(edit=skip_on_one_rank), 2, "went different ways", ep_degree=2)
