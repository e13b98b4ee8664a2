"""Hybrid sharding: ZeRO inside groups of ranks, which are replicas of each other."""

import json
from dataclasses import replace

import pytest

from colo_plugin.cli.main import main
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_same_updates, train
from tests.zero.jobs import branching_job, check

TIED = Oracle(Job(config=DECODER | dict(tie_word_embeddings=True)))
BRANCHING = Oracle(branching_job())
HYBRID = dict(zero_shard_degree=2)


def in_two_microbatches(job):
    return replace(job, args=job.args | dict(per_device_train_batch_size=1, gradient_accumulation_steps=2))


@pytest.mark.parametrize(
    "plugin", [dict(zero_stage=1), dict(zero_stage=2), dict(zero_stage=3), dict(zero_stage=3, placement="cpu")], ids=str
)
def test_it_trains_like_stock_and_shards_over_its_group_only(plugin, tmp_path):
    ranks = check(TIED, tmp_path, 4, in_two_microbatches(TIED.job), **HYBRID | plugin)
    two_moments = 2 * sum(weight.nbytes for weight in TIED.run[1].values())
    for rank in ranks:
        assert 0.45 < (rank["device"]["optimizer"] + rank["host"]["optimizer"]) / two_moments < 0.55


def test_it_combines_with_a_pipeline_and_its_tied_weights(tmp_path):
    check(TIED, tmp_path, 8, in_two_microbatches(TIED.job), pp_degree=2, zero_stage=2, **HYBRID)


@pytest.mark.parametrize("options", [{}, dict(placement="auto", device_memory=600_000)], ids=str)
def test_replicas_that_skip_different_layers_neither_hang_nor_part(options, tmp_path):
    check(BRANCHING, tmp_path, 4, zero_stage=3, **HYBRID | options)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((4, dict(zero_stage=3, **HYBRID)), (2, dict(tp_degree=2))),
        ((2, dict(pp_degree=2)), (4, dict(zero_stage=2, **HYBRID))),
    ],
    ids=["from", "into"],
)
def test_it_resumes_on_any_layout(first, second, tmp_path):
    job = replace(TIED.job, args=dict(save_strategy="steps", save_steps=2))
    train(job, *first, folder=tmp_path / "first")
    _, got = train(job, *second, resume=str(tmp_path / "first/checkpoint-2"))
    _, want, start = TIED.run
    assert_same_updates(start, got, want)


def test_the_report_names_it(tmp_path, capsys):
    check(TIED, tmp_path, 4, zero_stage=3, **HYBRID)
    assert json.loads((tmp_path / "colo_memory.json").read_text())["layout"]["zero_shard_degree"] == 2
    capsys.readouterr()
    assert main(["report", str(tmp_path)]) == 0
    assert "zero_shard_degree 2" in " ".join(capsys.readouterr().out.split())
