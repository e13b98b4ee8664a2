"""Each layout trains on GPUs what the stock Trainer trains on one."""

import pytest

from tests.cuda.jobs import PLAIN, RECOMPUTING, SHALLOW, GpuJob, check
from tests.oracle import Oracle
from tests.zero.jobs import RECOMPUTE, moved_in_last_step, predictions, skip_layers

pytestmark = pytest.mark.cuda

# Interleaving needs two layers for each stage.
FOUR_LAYERS = Oracle(GpuJob(config=SHALLOW | dict(num_hidden_layers=4), args=dict(max_steps=2), after=predictions))
BRANCHING = Oracle(GpuJob(config=SHALLOW | dict(num_hidden_layers=4), args=RECOMPUTE, edit=skip_layers))


def test_one_gpu():
    check(PLAIN, 1)


def test_tensor_parallelism():
    check(PLAIN, 2, tp_degree=2)


def test_sequence_parallelism():
    check(RECOMPUTING, 2, tp_degree=2, sequence_parallel=True)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_each_pipeline_schedule(schedule):
    check(FOUR_LAYERS, 2, pp_degree=2, schedule=schedule)


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_each_zero_stage(zero_stage):
    check(PLAIN, 2, zero_stage=zero_stage)


def test_zero3_with_tensor_parallelism():
    check(RECOMPUTING, 4, tp_degree=2, zero_stage=3)


def test_all_three_axes_together():
    check(PLAIN, 8, tp_degree=2, pp_degree=2, zero_stage=1)


@pytest.mark.parametrize("placement", [None, "cpu"])
@pytest.mark.parametrize("zero_stage", [2, 3])
def test_hybrid_sharding(zero_stage, placement):
    ranks = check(PLAIN, 4, zero_stage=zero_stage, zero_shard_degree=2, placement=placement)
    two_moments = 2 * sum(weight.nbytes for weight in PLAIN.run[1].values())
    for rank in ranks:
        # Sharding over all four ranks, or over none, would train the same model.
        share = (rank["device"]["optimizer"] + rank["host"]["optimizer"]) / two_moments
        assert 0.45 < share < 0.75
        assert bool(moved_in_last_step(rank)) == (placement == "cpu")


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_layers_that_a_rank_skips_cause_no_hang(zero_stage):
    check(BRANCHING, 2, zero_stage=zero_stage)
