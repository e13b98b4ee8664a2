"""A few draws of the random matrix, and checks of the matrix itself. `python -m tests.matrix 0-99` runs it all."""

import os
import subprocess
import sys
from dataclasses import fields, replace

import pytest

from colo_plugin.config import PLACEMENTS, SCHEDULES, Settings
from tests.matrix.draws import MAX_RANKS, Layout, Script, draw
from tests.matrix.jobs import Refused, make_job
from tests.matrix.verdict import assert_refused_by_name, check, comparison
from tests.training import saved_weights, train

DRAWS = [draw(seed) for seed in range(100)]
LAYOUTS = [each.layout for each in DRAWS]


def drawn_values(key):
    return [layout.settings[key] for layout in LAYOUTS if key in layout.settings]


@pytest.mark.parametrize("key", [each.name for each in fields(Settings) if each.name != "head_cost"])
def test_every_setting_is_drawn(key):
    assert sum(bool(value) and repr(value) != "1" for value in drawn_values(key)) >= 5


def test_every_choice_is_drawn():
    assert {layout.num_ranks for layout in LAYOUTS} == set(range(1, MAX_RANKS + 1))
    assert set(drawn_values("zero_stage")) == {0, 1, 2, 3}
    assert set(drawn_values("placement")) == set(PLACEMENTS)
    assert set(drawn_values("schedule")) == set(SCHEDULES)
    for field in fields(Script):
        assert len({getattr(each.script, field.name) for each in DRAWS}) > 1, field.name


def test_another_process_draws_the_same():
    code = "from tests.matrix.draws import draw; print([draw(seed) for seed in range(100)])"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert printed.strip() == str(DRAWS)


@pytest.mark.parametrize("seed", [9, 10, 12, 36])
def test_a_draw_trains_like_stock(seed):
    assert check(DRAWS[seed]) is None, DRAWS[seed]


def test_a_layout_that_cannot_run_is_refused_by_name():
    layout = Layout(2, dict(pp_degree=2, zero_stage=3))
    assert "zero_stage=3 under a pipeline" in check(replace(DRAWS[36], layout=layout))


@pytest.mark.parametrize(
    "other", [{"loss": []}, Refused("Remove tp_degree.", num_updates=1), Refused("No.", num_updates=0)], ids=repr
)
def test_a_refusal_fails_if_it_is_partial_late_or_nameless(other):
    with pytest.raises(AssertionError):
        assert_refused_by_name([Refused("Remove tp_degree.", num_updates=0), other], dict(tp_degree=2))


@pytest.mark.parametrize("changes", [{}, dict(optimizer="adamw_8bit"), dict(bf16=True)], ids=str)
def test_each_tolerance_notices_a_weight_that_lost_a_quarter_of_its_update(changes):
    drawn = replace(DRAWS[36], script=replace(DRAWS[36].script, **changes))
    job = make_job(drawn)
    compare = comparison(drawn, job)
    ranks, weights = train(job)
    compare(ranks, weights)
    name = "model.layers.1.self_attn.o_proj.weight"
    weights[name] = weights[name].lerp(saved_weights(job.base.name)[name], 0.25)
    with pytest.raises(AssertionError, match=name):
        compare(ranks, weights)
