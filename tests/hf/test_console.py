"""What a run prints: the start-up table, the log lines and the pointer to the report."""

import ast
import logging
import re
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from colo_plugin.hf import planning
from colo_plugin.planner.search import estimate_layouts
from tests.training import DECODER, Job, train

JOB = Job(config=DECODER | {"num_hidden_layers": 2}, args={"max_steps": 1})


@pytest.fixture
def printed(capfd, monkeypatch, tmp_path):
    """Returns rank 0's `after` value, and both streams with the table's borders and line breaks taken out."""
    monkeypatch.setenv("COLUMNS", "100")

    def printed(job, num_ranks, **plugin):
        ranks, _ = train(job, num_ranks, plugin, tmp_path / "my [b]run")
        out, err = capfd.readouterr()
        return ranks[0]["after"], out, " ".join(err.replace("│", " ").split())

    return printed


def test_a_plain_run_prints_its_model_short_log_lines_and_the_way_to_the_report(printed, tmp_path):
    job = replace(JOB, after=lambda trainer: trainer.state.log_history[0])
    logged, out, err = printed(job, 2, zero_stage=2, async_save=True)
    assert f"Parameters {job.model().num_parameters():,}, all trainable" in err
    assert "Precision float32 weights, no autocast" in err
    assert "ZeRO shards gradients and optimizer state over 2 ranks" in err
    assert "8 = 2 per device x 2 dp x 2 accumulation" in err
    assert "in the background (async_save)" in err
    assert "None" not in err and "DDP" not in err
    assert err.count(f"colo report '{tmp_path}/my [b]run'") == 1
    line = next(line for line in out.splitlines() if line.startswith("{'loss'"))
    assert len(line) <= 150
    assert ast.literal_eval(line).keys() >= {"grad_norm", "tokens_per_second", "peak_device_gib"}
    assert logged.keys() >= {"peak_host_gib", "device_optimizer_gib"}


def test_the_table_gives_precision_adapters_and_the_accumulation_that_matches_ddp(printed):
    def with_adapters(model):
        return get_peft_model(model.to(torch.bfloat16), LoraConfig(r=2, target_modules=["q_proj"]))

    job = replace(JOB, edit=with_adapters, args=JOB.args | {"bf16": True})
    trainable, total = job.model().get_nb_trainable_parameters()
    _, _, err = printed(job, 2, tp_degree=2, sequence_parallel=True, fused_kernels=False)
    assert f"{total:,}, {trainable:,} trainable" in err
    assert "bfloat16 and float32 weights, bfloat16 autocast" in err
    assert "with sequence parallelism" in err and "Fused kernels off" in err
    assert re.search(r"8 = 2 per device x 1 dp x 4 accumulation DDP would take 16.*accumulation_steps=8", err)


def test_the_table_names_every_axis_and_what_is_offloaded(printed):
    job = Job("mixtral", JOB.config | {"num_local_experts": 2}, args=JOB.args | {"gradient_checkpointing": True})
    settings = dict(cp_degree=2, ep_degree=2, placement="auto", device_memory="1G", offload_activations=True)
    _, _, err = printed(job, 2, **settings)
    assert "tp 1 x pp 1 x dp 1 x cp 2, ep 2, ZeRO stage 0" in err
    for phrase in ("up to 1.0 GiB", "Placement auto", "gradient checkpointing, layer inputs offloaded"):
        assert phrase in err


def test_the_table_says_when_the_planner_has_raised_the_accumulation(printed, monkeypatch):
    def only_pipelines(*args):
        return [each for each in estimate_layouts(*args) if each.settings.pp == 2]

    monkeypatch.setattr(planning, "estimate_layouts", only_pipelines)
    monkeypatch.setattr(planning, "logger", logging.Logger("straight to stderr"))
    _, _, err = printed(JOB, 2, tp_degree=None, schedule="1f1b")
    assert "The planner chose tp 1 x pp 2 x dp 1 x cp 1, ep 1, ZeRO stage 0, schedule 1f1b." in err
    assert "1f1b schedule, cut before layer 1" in err
    assert "8 = 2 per device x 1 dp x 4 accumulation The planner raised gradient_accumulation_steps from 2" in err
    assert "DDP would" not in err
