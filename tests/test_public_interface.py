"""A release may add names and optional arguments. It may not remove or reorder any, or change a default."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from colo_plugin import ColoPlugin
from tests.public_interface import current_interface, read_interface, still_serves
from tests.ranks import on_ranks

RELEASED = read_interface(Path(__file__).with_name("public_interface.txt"))
RELEASED_SETTINGS = {
    "tp_degree": [1, 2],
    "pp_degree": [1, 2],
    "zero_stage": [0, 1, 2, 3],
    "placement": ["cuda", "cpu", "auto"],
    "schedule": ["gpipe", "1f1b", "interleaved", "zero-bubble"],
    "device_memory": [1024, "24GiB", "1.5 GB"],
    "sequence_parallel": [True, False],
    "pp_cuts": [[8, 16]],
    "tp_plan": [{"up": style} for style in ("colwise", "rowwise", "packed_colwise", "qkv", "grouped_qkv", "replicate")],
}
UNDER_THE_RELEASED_BOOT_FILE = """
import json, os, sys
del os.environ["COLO_PLUGIN_HOOK"]
import tests.released_boot

import torch
from accelerate import Accelerator
from accelerate.commands import launch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

folder = sys.argv[1]
config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
AutoModelForCausalLM.from_config(config).save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
found = {
    "launcher": launch.launch_command_parser().parse_args(["--config", "a.yaml", "train.py"]).config_file == "a.yaml",
    "lazy loading": type(model.lm_head.weight) is not torch.nn.Parameter,
    "Trainer": hasattr(Trainer(model, TrainingArguments(folder, use_cpu=True)).accelerator, "pipeline_step"),
    "Accelerator": hasattr(Accelerator(cpu=True), "pipeline_step"),
}
print(json.dumps(found))
"""


def test_every_released_name_flag_and_signature_still_serves():
    (current,) = on_ranks(1, current_interface)
    broken = [
        f"{name}: released as {description or 'a name'}, now {current.get(name, 'missing')}"
        for name, description in RELEASED.items()
        if name not in current or not still_serves(description, current[name])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("released", "current", "serves"),
    [
        ("(a, b=(1, 2))", "(a, b=(1, 2), c=None, *, d=0)", True),
        ("(*, a=1, **rest)", "(*, b=2, a=1, **rest)", True),
        ("(a, *, b=1)", "(a, b=1)", True),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(*, a=1)", "(*, a=2)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("(a)", "", False),
        ("nargs=1, default=8", "nargs=1, default=4", False),
    ],
)
def test_only_optional_additions_count_as_compatible(released, current, serves):
    assert still_serves(released, current) == serves


@pytest.mark.parametrize("key", RELEASED_SETTINGS)
def test_the_colo_section_takes_every_released_key_and_value(key, monkeypatch):
    for value in RELEASED_SETTINGS[key]:
        monkeypatch.setenv("COLO_PLUGIN_CONFIG", json.dumps({key: value}))
        assert f"{key}=" in repr(ColoPlugin()), value


def test_the_released_boot_file_still_turns_the_plugin_on(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", UNDER_THE_RELEASED_BOOT_FILE, tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"COLO_PLUGIN_HOOK": "0", "COLO_PLUGIN_CONFIG": '{"zero_stage": 1}'},
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found == dict.fromkeys(["launcher", "lazy loading", "Trainer", "Accelerator"], True)
