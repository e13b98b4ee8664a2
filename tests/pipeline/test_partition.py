import itertools
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.pipeline.partition import assign_stages, balance, partition_layers, pipeline_problems
from tests.training import DECODER


def structure_of(family="llama", auto_class=AutoModelForCausalLM, **config):
    with torch.device("meta"):
        return describe(auto_class.from_config(AutoConfig.for_model(family, **DECODER | config)), Settings())


def dearest(costs, bounds):
    return max(sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds))


def test_no_other_cut_has_a_cheaper_dearest_stage():
    draws = random.Random(0)
    for _ in range(300):
        costs = [draws.choice([0, 1, 1, 2, 5, 40]) for _ in range(draws.randint(1, 9))]
        num_parts = draws.randint(1, len(costs))
        bounds = balance(costs, num_parts)
        assert list(bounds) == sorted({0, *bounds, len(costs)}) and len(bounds) == num_parts + 1
        others = itertools.combinations(range(1, len(costs)), num_parts - 1)
        assert dearest(costs, bounds) == min(dearest(costs, (0, *cuts, len(costs))) for cuts in others)


@pytest.mark.parametrize(("num_layers", "num_parts"), [(9, 4), (33, 8), (13, 6)])
def test_equal_layers_are_spread_evenly(num_layers, num_parts):
    lengths = [stop - start for start, stop in itertools.pairwise(balance([1.0] * num_layers, num_parts))]
    assert max(lengths) - min(lengths) == 1


def test_a_large_head_takes_the_place_of_layers():
    settings = Settings(pp_degree=2)
    assert partition_layers(structure_of(num_hidden_layers=12, vocab_size=64), settings).bounds == (0, 6, 12)
    assert partition_layers(structure_of(num_hidden_layers=12, vocab_size=2048), settings).bounds == (0, 8, 12)


def test_each_weight_lives_on_its_own_stage_and_a_tied_one_on_both_ends():
    structure = structure_of(num_hidden_layers=6, tie_word_embeddings=True)
    cut = partition_layers(structure, Settings(pp_degree=3, schedule="interleaved", pp_cuts=(1, 2, 3, 4, 5)))
    stages = assign_stages(structure, cut)
    of_layers = [{stages[name] for name in stages if f".layers.{index}." in name} for index in range(6)]
    assert of_layers == [{(0,)}, {(1,)}, {(2,)}] * 2
    assert stages["model.embed_tokens.weight"] == (0, 2)
    assert stages["model.norm.weight"] == (2,)


@pytest.mark.parametrize(
    ("model", "settings", "phrase"),
    [
        ({}, dict(pp_degree=8), "Use pp_degree=4 or less"),
        ({}, dict(pp_degree=4, schedule="interleaved"), "Use pp_degree=2 or less"),
        ({}, dict(pp_degree=2, pp_cuts=(4,)), "between 1 and 3"),
        (dict(family="opt", layerdrop=0.1), dict(pp_degree=2), "layerdrop=0"),
        (dict(family="t5", auto_class=AutoModelForSeq2SeqLM), dict(pp_degree=2), "Use tp_degree or zero_stage=3"),
    ],
)
def test_what_cannot_be_cut_names_what_would_work(model, settings, phrase):
    (problem,) = pipeline_problems(structure_of(**model), Settings(**settings))
    assert phrase in problem
