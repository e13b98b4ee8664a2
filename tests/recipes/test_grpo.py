"""recipes/grpo.py on a tiny local model."""

import json
import re
import runpy

import pytest

from tests import online_rl  # noqa: F401  (imports TRL's trainers once, before any fork)
from tests.recipes.test_recipes import RECIPES, run, tiny  # noqa: F401
from tests.training import assert_same_updates, saved_weights

SHORT = (
    "--max_steps 2 --learning_rate 1e-2 --adam_epsilon 1e-2 --eval_rows 4 --sample_tokens 2 --max_completion_length 12 "
    "--gradient_accumulation_steps 4 --gradient_checkpointing false --beta 0.1"
)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("48 / 2 = 24.", "so <<48/2=24>>24 clips\n#### 24", 1),
        ("It costs $1,200.50", "1200.5", 1),
        ("24, or 25", "24", 0),
        ("5-3", "-3", 0),
        ("about .5", "0.50", 1),
        ("no idea", "24", 0),
    ],
)
def test_the_reward_compares_the_last_numbers(completion, answer, reward):
    assert runpy.run_path(str(RECIPES / "grpo.py"))["correct"]([completion], answer=[answer]) == [reward]


def test_two_tp_ranks_learn_what_one_process_does(tiny, tmp_path):  # noqa: F811
    rewards = []
    for name, num_ranks in [("one", 1), ("two", 2)]:
        status, text = run("grpo", tiny, f"{SHORT} --output_dir {tmp_path / name}", num_ranks, tp_degree=2)
        assert status == 0
        rewards.append(re.search(r"Held-out reward: (\S+) -> (\S+)\. ", text).groups())
    assert rewards[0] == rewards[1]
    assert_same_updates(saved_weights(tiny), saved_weights(tmp_path / "two"), saved_weights(tmp_path / "one"))


def test_answers_without_a_number_get_a_message(tiny, tmp_path):  # noqa: F811
    (tmp_path / "rows.csv").write_text("question,answer\n" + "Which colour?,Blue\n" * 8)
    status, _ = run("grpo", tiny, f"{SHORT} --output_dir {tmp_path / 'out'} --data {tmp_path / 'rows.csv'}")
    assert "an answer with a number" in status


def test_the_muon_flag_chooses_the_optimizer(tiny, tmp_path):  # noqa: F811
    status, _ = run("grpo", tiny, f"{SHORT} --muon --save_steps 2 --output_dir {tmp_path}", 2, zero_stage=3)
    assert status == 0
    saved = json.loads((tmp_path / "checkpoint-2/colo_optimizer.json").read_text())["parameters"]
    assert "momentum_buffer" in saved["model.layers.0.mlp.up_proj.weight"]["owned"]["state"]
