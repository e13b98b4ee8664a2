import itertools
import json
import re

import pytest
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM, LlavaConfig, LlavaForConditionalGeneration

from colo_plugin.cli.main import main
from colo_plugin.comm.dims import ParallelDims, layout_problems
from colo_plugin.config import Settings, read_settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.pipeline.partition import partition_layers
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.rates import H100, RTX_4090
from colo_plugin.planner.search import estimate_layouts
from colo_plugin.planner.shapes import ModelShape
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights, starting_weights, token_rows, train

EIGHT_BILLION = dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    LlamaConfig(**EIGHT_BILLION).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda words: main(["plan", str(tmp_path), *words.split()])


def test_plan_writes_a_valid_file_and_never_overwrites_one_unasked(plan, tmp_path, capsys):
    assert plan("--gpus 8 --device-memory 80G --seq-len 4096") == 0
    output = capsys.readouterr().out
    assert "8.03B parameters. Every figure is an estimate" in output
    assert "It assumes the H100" in output
    rows = re.findall(r"^ *(\d+) +(\d+) +\d+ +\d+ +\d+ +\d(?: +[\d.]+){4} +([\d.]+)", output, re.M)
    assert len(rows) == 5
    for (*earlier, larger), (*later, smaller) in itertools.combinations(rows, 2):
        assert earlier != later or float(smaller) < 0.86 * float(larger), "a near-duplicate"
    text = (tmp_path / "colo.yaml").read_text()
    settings, problems = read_settings(yaml.safe_load(text)["colo"])
    assert not problems + layout_problems(settings, 8)
    assert settings.zero or settings.tp * settings.pp > 1, "135 GiB of state cannot be replicated"
    assert plan("--gpus 1 --lora") == 0
    assert (tmp_path / "colo.yaml").read_text() == text


def test_plan_says_what_would_fit_when_nothing_does(plan, tmp_path, capsys):
    assert plan("--gpus 1 --device-memory 24GiB --host-memory 32GiB") == 1
    output = capsys.readouterr().out
    assert all(remedy in output for remedy in ("RTX 4090", "--lora", "host memory a machine and", "--gpus 8"))
    assert not (tmp_path / "colo.yaml").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--device-memory lots", "--device-memory: 'lots' is not a size"),
        ("--host-memory 512", "--host-memory 512 is only 512 B. Give a unit"),
        ("--gpus 12", "Set --gpus-per-machine"),
        ("--batch-size 2 --global-batch 3", "must be a multiple"),
    ],
)
def test_plan_rejects_bad_input(plan, words, cause, capsys):
    assert plan(words) == 2
    assert cause in capsys.readouterr().err


def test_plan_names_a_folder_that_does_not_exist(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "none")]) == 2
    assert "none does not exist" in capsys.readouterr().err


def test_plan_counts_a_vision_tower_and_prints_the_folders_name_as_text(tmp_path, capsys):
    folder = tmp_path / "[b]:smile:"
    LlavaConfig().save_pretrained(folder)
    assert main(["plan", str(folder), "--lora", "--output", str(folder / "colo.yaml")]) == 0
    output = capsys.readouterr().out
    assert "[b]:smile:" in output and "7.06B parameters" in output  # 6.74B without the tower


def test_with_no_layout_given_the_job_fits_keeps_the_stock_global_batch_and_matches_its_estimate(tmp_path):
    config = DECODER | dict(hidden_size=128, intermediate_size=384, head_dim=32)
    job = Job(config=config, rows=token_rows(24, lengths=(12, 13)))
    capacity = 9_000_000  # 12.8 MB of state: replicas do not fit

    def run():
        trainer = job.make_trainer(tmp_path, 2, dict(tp_degree=None, device_memory=capacity))
        trainer.train()
        trainer.save_model()
        return trainer.colo.settings, trainer.get_total_train_batch_size(trainer.args)

    first, second = on_ranks(2, run)
    assert first == second
    assert first[1] == 8

    assert_same_updates(starting_weights(job), saved_weights(tmp_path), train(job)[1])
    report = json.loads((tmp_path / "colo_memory.json").read_text())
    measured = max(rank["peak_device_bytes"] for rank in report["ranks"])
    assert measured <= capacity
    torch.testing.assert_close(float(report["predicted"]["peak_device_bytes"]), float(measured), rtol=0.1, atol=0)


@pytest.fixture(scope="module")
def structure():
    with torch.device("meta"):
        return describe(LlamaForCausalLM(LlamaConfig(**EIGHT_BILLION)).bfloat16(), Settings())


def test_on_several_machines_zero_3_is_fastest_inside_each(structure):
    def zero_3(num_devices):
        hardware = Hardware(num_devices, 8, 72 * 2**30, None, H100, can_offload=False)
        estimates = estimate_layouts(structure, Settings(), Workload(1, 2048, 8 * num_devices), hardware)
        return [each for each in estimates if each.settings.zero == 3 and not each.settings.splits_model]

    assert [each.settings.zero_shard_degree for each in zero_3(8)] == [None]
    hybrid, full = zero_3(32)
    assert (hybrid.settings.zero_shard_degree, full.settings.zero_shard_degree) == (8, None)
    assert hybrid.device["optimizer"] == pytest.approx(4 * full.device["optimizer"], rel=0.01)


FOUR_GPUS = Hardware(4, 4, 72 * 2**30, None, H100, can_offload=False)


def estimate_of(structure, work, hardware=FOUR_GPUS, **settings):
    (estimate,) = estimate_layouts(structure, Settings(**settings), work, hardware)
    return estimate


@pytest.mark.parametrize("zero_stage", [1, 2])
def test_frozen_weights_are_not_traffic_below_zero_3(structure, zero_stage):
    work = Workload(1, 2048, 4, lora_rank=16)
    ddp, sharded = (estimate_of(structure, work, zero_stage=stage) for stage in (0, zero_stage))
    # A reduce-scatter and an all-gather of the adapters are one all-reduce of them.
    assert sharded.sent_bytes == pytest.approx(ddp.sent_bytes, rel=0.01)
    assert estimate_of(structure, work, zero_stage=3).sent_bytes > 50 * ddp.sent_bytes


def test_a_pipeline_still_pays_for_the_vision_tower():
    with torch.device("meta"):
        structure = describe(LlavaForConditionalGeneration(LlavaConfig()), Settings())
    settings = Settings(pp_degree=2)
    stages = ModelShape(structure, 1).stages(settings, ParallelDims.of(settings, 2), Workload(1, 2048, 8))
    assert sum(len(stage.layers) for alike in stages for stage in alike) == 32 + 24


def test_fused_kernels_keep_fewer_activations_and_are_assumed_on_a_gpu(structure):
    work = Workload(1, 4096, 4, autocasts=True)
    default, fused, unfused = (
        estimate_of(structure, work, zero_stage=3, fused_kernels=fuses) for fuses in (None, True, False)
    )
    assert default.device == fused.device
    # For a token in a layer: the activation's result, and a float32 copy for each of two norms.
    saved = 32 * 4096 * (2 * 14336 + 2 * 4 * 4096)
    assert unfused.device["other"] - fused.device["other"] == pytest.approx(saved, rel=0.1)
    assert fused.seconds < unfused.seconds


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_offloaded_model_takes_18_host_bytes_a_parameter_whatever_its_dtype(dtype):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**EIGHT_BILLION, num_hidden_layers=8)).to(dtype)
    hardware = Hardware(1, 1, 21 * 2**30, None, RTX_4090)
    work = Workload(2, 1024, 8, recomputes=True, autocasts=True)
    estimate = estimate_of(describe(model, Settings()), work, hardware, zero_stage=0, placement="auto")
    assert estimate.host_bytes == pytest.approx(18 * model.num_parameters(), rel=0.001)
    assert estimate.device_bytes <= hardware.device_bytes


def test_the_planner_compares_schedules(structure):
    estimates = estimate_layouts(structure, Settings(), Workload(1, 2048, 8), FOUR_GPUS)
    by_schedule = {each.settings.schedule: each for each in estimates if each.settings.pp == 4}
    assert by_schedule.keys() == {"1f1b", "interleaved", "zero-bubble"}
    plain, interleaved = by_schedule["1f1b"], by_schedule["interleaved"]
    assert by_schedule["zero-bubble"].seconds < interleaved.seconds < plain.seconds
    assert interleaved.device_bytes > plain.device_bytes


def test_the_last_stage_gives_up_layers_for_the_labels_that_its_head_scores(structure):
    def num_last_layers(labelled_share):
        work = Workload(1, 2048, 16, labelled_share=labelled_share)
        best = estimate_of(structure, work, pp_degree=4)
        return len(partition_layers(structure, best.settings).layers_of(3))

    assert num_last_layers(0.05) == 8
    assert num_last_layers(1.0) == 6, "the head multiplies as much as 2.4 layers"
