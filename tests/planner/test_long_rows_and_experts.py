"""The planner's part in context parallelism, expert parallelism and offloaded activations."""

import re
from dataclasses import replace

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from benchmarks.config_sizes import CONFIGS, MIXTURES
from colo_plugin.cli.main import main
from colo_plugin.comm.dims import layout_problems
from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.longest import STEP, longest_row
from colo_plugin.planner.rates import H100
from colo_plugin.planner.search import estimate_layouts
from tests.ranks import on_ranks
from tests.training import DECODER, Job

GIB = 2**30
MACHINE = Hardware(8, 8, 72 * GIB, None, H100)
DENSE = dict(
    model_type="llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8,
    vocab_size=128256,
)  # fmt: skip
MIXTURE = MIXTURES["Qwen3-30B-A3B"] | dict(num_hidden_layers=4)


def structure_of(sizes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype=torch.bfloat16)
    return describe(model, Settings())


@pytest.fixture(scope="module")
def dense():
    return structure_of(DENSE)


@pytest.fixture(scope="module")
def mixture():
    return structure_of(MIXTURE)


def rows_of(length, recomputes=True):
    return Workload(1, length, 16, recomputes, autocasts=True)


def estimate_of(structure, length, hardware=MACHINE, **settings):
    (estimate,) = estimate_layouts(structure, Settings(**settings), rows_of(length), hardware)
    return estimate


def offered(structure, work, hardware=MACHINE, **given):
    return [each.settings for each in estimate_layouts(structure, Settings(**given), work, hardware)]


def test_cp_divides_the_activations_and_zero_shards_over_its_ranks_too(dense):
    short = estimate_of(dense, 2**15, zero_stage=3)
    split = estimate_of(dense, 2**18, zero_stage=3, cp_degree=8)
    assert split.device["optimizer"] == short.device["optimizer"]
    assert short.device["other"] < split.device["other"] < 1.2 * short.device["other"]


def test_attention_waits_for_the_cp_rank_with_the_most_heads():
    def seconds(num_heads):
        model = structure_of(
            DENSE | dict(hidden_size=128 * num_heads, num_attention_heads=num_heads, num_key_value_heads=1)
        )
        return estimate_of(model, 2**22, zero_stage=3, cp_degree=8).seconds

    assert seconds(9) == pytest.approx(2 * seconds(8), rel=0.05)


def test_offloaded_inputs_take_host_memory_and_under_auto_leave_only_as_far_as_needed(dense):
    kept, offloaded, on_demand = (
        estimate_of(dense, 2**16, zero_stage=3, **settings)
        for settings in ({}, dict(offload_activations=True), dict(offload_activations=True, placement="auto"))
    )
    layer_input = 2**16 * 4096 * 2
    assert offloaded.host_bytes == 8 * layer_input
    assert 5 * layer_input <= kept.device_bytes - offloaded.device_bytes < 8 * layer_input
    assert on_demand.device["other"] >= kept.device["other"]
    assert on_demand.least_device_bytes < kept.device_bytes - 5 * layer_input


def test_ep_sends_tokens_in_place_of_weights_and_is_slow_between_machines(mixture):
    plain, shared_out = (estimate_of(mixture, 4096, zero_stage=3, ep_degree=ep) for ep in (1, 8))
    assert shared_out.device["optimizer"] == pytest.approx(plain.device["optimizer"], rel=0.001)
    assert shared_out.sent_bytes < plain.sent_bytes / 2
    two_machines = replace(MACHINE, num_devices=16)
    inside, across = (estimate_of(mixture, 4096, two_machines, zero_stage=1, ep_degree=ep) for ep in (8, 16))
    assert across.seconds > 1.2 * inside.seconds


def test_ordinary_rows_get_none_of_the_three_while_something_fits(dense):
    layouts = offered(dense, rows_of(4096), replace(MACHINE, device_bytes=12 * GIB))
    assert not any(each.cp > 1 or each.ep > 1 or each.offload_activations for each in layouts)


@pytest.mark.parametrize("recomputes", [False, True])
def test_long_rows_get_only_layouts_that_would_not_be_refused(dense, recomputes):
    layouts = offered(dense, rows_of(2**20, recomputes))
    assert any(each.cp > 1 for each in layouts)
    assert any(each.offload_activations for each in layouts) == recomputes
    assert not any(layout_problems(each, 8, 8) for each in layouts)


def test_ep_is_offered_in_degrees_that_divide_the_experts():
    layouts = offered(structure_of(MIXTURE | dict(num_experts=12)), rows_of(4096))
    assert {each.ep for each in layouts if each.tp == each.pp == 1} == {1, 4}


@pytest.mark.parametrize(
    "given",
    [
        dict(cp_degree=2, ep_degree=4, offload_activations=True),
        dict(cp_degree=1, ep_degree=1, offload_activations=False),
    ],
)
def test_given_values_stay(mixture, given):
    layouts = offered(mixture, rows_of(2**20), **given)
    assert len(layouts) > 1
    assert all(given.items() <= each.as_section().items() and not layout_problems(each, 8) for each in layouts)


@pytest.mark.parametrize("host_bytes", [None, 64 * GIB])
def test_the_longest_row_fits_and_no_layout_fits_a_longer_one(dense, host_bytes):
    hardware = replace(MACHINE, num_devices=2, per_machine=2, host_bytes=host_bytes)
    length, estimate = longest_row(dense, Settings(), rows_of(1), hardware)
    assert estimate_of(dense, length, hardware, **estimate.settings.as_section()).fits(hardware)
    assert not any(
        each.fits(hardware) for each in estimate_layouts(dense, Settings(), rows_of(length + STEP), hardware)
    )


@pytest.fixture
def plan(tmp_path, monkeypatch):
    AutoConfig.for_model(**DENSE).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda words: main(["plan", str(tmp_path), *words.split()])


def test_plan_keeps_the_settings_of_a_file_and_says_their_longest_row(plan, tmp_path, capsys):
    words = f"--config {CONFIGS}/long-context.yaml --gradient-checkpointing --seq-len"
    assert plan(f"{words} 1048576") == 0
    assert yaml.safe_load((tmp_path / "colo.yaml").read_text()) == yaml.safe_load(
        (CONFIGS / "long-context.yaml").read_text()
    )
    longest = re.search(r"longest row that fits has ([\d,]+) tokens.* of host memory", capsys.readouterr().out)
    length = int(longest[1].replace(",", ""))
    assert [plan(f"{words} {length + more}") for more in (0, STEP)] == [0, 1]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("long-context.yaml", "Pass --gradient-checkpointing"),
        ("long-context.yaml --gpus 4", "needs a multiple of 8"),
        ("experts.yaml", "experts interface"),
        ("zero-2.yaml --global-batch 4", "the 8 replicas"),
        ("missing.yaml", "is missing"),
    ],
)
def test_plan_refuses_a_file_that_training_would_refuse(plan, words, phrase, capsys):
    assert plan(f"--config {CONFIGS}/{words}") == 2
    assert phrase in capsys.readouterr().err


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return super().get_train_dataloader()


def test_a_trainer_gets_cp_only_if_its_ranks_may_share_a_batch(tmp_path):
    config = DECODER | dict(num_hidden_layers=1, num_key_value_heads=1)
    rows = [{"input_ids": [3] * 4096, "labels": [3] * 4096}] * 8

    def chosen():
        found = []
        for trainer, given in [(Trainer, {}), (OwnLoader, {}), (OwnLoader, dict(cp_degree=2))]:
            plugin = dict(tp_degree=None, device_memory="1MiB", sequence_parallel=False, **given)
            made = Job(config=config, rows=rows, trainer=trainer).make_trainer(tmp_path, 2, plugin)
            made.colo.ensure_mesh(made.model)
            found.append((made.colo.settings.cp, made.get_total_train_batch_size(made.args)))
        return found

    assert on_ranks(2, chosen) == [[(2, 8), (1, 8), (2, 8)]] * 2
