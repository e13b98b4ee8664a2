import pytest

from colo_plugin.comm.dims import layout_problems
from colo_plugin.config import Settings, parse_bytes, read_settings


@pytest.mark.parametrize(
    ("text", "size"),
    [(1024, 1024), (" 1.5 gb", 1_500_000_000), (4e6, 4_000_000), ("80G", 80 * 2**30), ("80GiB", 80 * 2**30)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["24iB", "1,5GB", -1, 0, True, "lots", "1e999", "1e30", float("inf")])
def test_an_unclear_size_is_rejected(text):
    with pytest.raises(ValueError, match="24GiB"):
        parse_bytes(text)


def test_every_mistake_is_reported_with_its_fix():
    settings, problems = read_settings(
        {"tp_degre": 2, "zero_stage": True, "placement": "gpu", "pp_degree": 2, "pp_cuts": [3, 1]}
    )
    assert settings == Settings(pp_degree=2)
    for problem, fix in zip(problems, ["'tp_degree'?", "0, 1, 2, 3", "'auto'", "rising"], strict=True):
        assert fix in problem


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (Settings(tp_degree=2, pp_degree=2), "Launch 4 or 8"),
        (Settings(tp_degree=6), "divides 3"),
        (Settings(pp_degree=2, zero_stage=3), "zero_stage 1 or 2"),
        (Settings(zero_stage=1, sequence_parallel=True), "Set tp_degree"),
        (Settings(pp_degree=3, pp_cuts=(4,)), "needs 2"),
    ],
)
def test_an_impossible_layout_names_the_fix(settings, fix):
    (problem,) = layout_problems(settings, 6, per_machine=3)
    assert fix in problem
