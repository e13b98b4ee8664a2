import itertools
from collections import Counter
from dataclasses import FrozenInstanceError

import pytest
import torch

from colo_plugin.comm.dims import AXES, ParallelDims
from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.plan import build_plan
from tests.training import DECODER, Job


def plan_of(num_ranks, **options):
    settings = Settings(**options)
    job = Job(config=DECODER | dict(tie_word_embeddings=True))
    with torch.device("meta"):
        model = job.model().bfloat16()
    return build_plan(describe(model, settings), settings, ParallelDims.of(settings, num_ranks))


def test_a_spec_says_how_a_parameter_is_split_stored_and_reduced():
    specs = plan_of(1024, tp_degree=2, zero_stage=3, zero_shard_degree=4).specs
    down, norm = specs["model.layers.1.mlp.down_proj.weight"], specs["model.norm.weight"]
    assert (down.shape, down.local_shape(0), down.unit) == ((48, 80), (48, 40), "model.layers.1")
    assert (down.storage_axes, down.replicate_axes, down.is_paged) == (("dp_shard",), ("dp_replicate",), True)
    assert (down.dtypes.stored, down.dtypes.master) == (torch.bfloat16, torch.float32)
    assert (norm.split, norm.storage_axes, norm.shard_axes, norm.is_paged) == (None, (), ("dp_shard",), False)
    with pytest.raises(FrozenInstanceError):
        down.zero_stage = 1


def test_a_plan_needs_no_values_and_is_the_same_each_time():
    options = dict(tp_degree=2, pp_degree=2, zero_stage=1)
    first, second = plan_of(8, **options), plan_of(8, **options)
    assert (first.specs, first.chunks) == (second.specs, second.chunks)
    assert first.specs["model.embed_tokens.weight"].pp_stages == (0, 1)


@pytest.mark.parametrize("zero", [dict(zero_stage=0), dict(zero_stage=2), dict(zero_stage=1, zero_shard_degree=2)])
def test_each_part_of_each_gradient_has_exactly_one_owner(zero):
    plan = plan_of(16, tp_degree=2, pp_degree=2, **zero)
    grid = itertools.product(*(range(plan.dims.size(axis)) for axis in AXES))
    ranks = [dict(zip(AXES, point, strict=True)) for point in grid]
    for spec in plan.specs.values():
        parts = [*spec.shard_axes, *(["tp"] if spec.split else [])]
        owners = Counter(tuple(rank[axis] for axis in parts) for rank in ranks if spec.is_owner(rank, spec.shard_axes))
        assert list(owners.values()) == [1] * plan.dims.size(*parts), spec.name
