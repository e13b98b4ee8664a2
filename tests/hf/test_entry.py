"""How the plugin gets into a job, and stays out of others."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, TrainingArguments

from colo_plugin import ColoPlugin
from colo_plugin.config import Refusal
from tests.ranks import free_port, on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, train

JOB = Job(config=DECODER | dict(num_hidden_layers=1))
SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("base")
rows = [dict(input_ids=torch.arange(3, 9), labels=torch.arange(3, 9))] * 8
Trainer(model, TrainingArguments("out", max_steps=1, use_cpu=True), train_dataset=rows).train()
sys.stdout.write(f"width {len(model.model.layers[0].mlp.up_proj.weight)} {sys.argv[1:]}\\n")
"""


def launch(folder, config):
    (folder / "colo.yaml").write_text(f"{config}\nmain_process_port: {free_port()}\n")
    (folder / "train.py").write_text(SCRIPT)
    words = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "--config",
        "colo.yaml",
        "train.py",
        "--config",
        "x",
    ]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=180, check=False)


def test_a_launch_file_shards_a_script_that_never_mentions_the_plugin(tmp_path):
    on_ranks(1, lambda: JOB.model().save_pretrained(tmp_path / "base"))
    result = launch(tmp_path, "num_processes: 2\nuse_cpu: true\ncolo:\n  tp_degree: 2")
    assert result.stdout.count("width 40 ['--config', 'x']") == 2, result.stderr


def test_a_launch_files_mistakes_are_reported_together(tmp_path):
    result = launch(tmp_path, "num_proceses: 2\ndistributed_type: FSDP\ncolo:\n  tp_degre: 2\n  schedule: fast")
    assert result.returncode
    assert all(fix in result.stderr for fix in ("'num_processes'?", "'tp_degree'?", "'1f1b'", "FSDP and the colo"))


@pytest.mark.parametrize(("switch", "hooks"), [("1", 1), ("0", 0)])
def test_the_start_up_hook_imports_nothing_and_can_be_turned_off(switch, hooks):
    code = "import sys; print('colo_plugin' in sys.modules, sum('AfterImport' in repr(f) for f in sys.meta_path))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"COLO_PLUGIN_HOOK": switch}, text=True
    )
    assert output.split() == ["False", str(hooks)]


def test_only_a_trainer_that_asks_changes_and_an_argument_beats_the_file(tmp_path):
    def run():
        args = TrainingArguments(str(tmp_path), use_cpu=True)
        assert type(Trainer(JOB.model(), args)) is Trainer
        os.environ["COLO_PLUGIN_CONFIG"] = json.dumps({"zero_stage": 3, "placement": "cpu"})
        return Trainer(JOB.model(), args, plugins=[ColoPlugin(zero_stage=1)]).colo.settings.as_section()

    assert on_ranks(1, run) == [{"zero_stage": 1, "placement": "cpu"}]


def test_wrong_keys_layouts_arguments_and_models_are_refused_together_on_every_rank():
    job = Job(config=JOB.config, args=dict(auto_find_batch_size=True))
    phrases = ("'zero_stage'?", "multiple of 2", "auto_find_batch_size", "needs 2 layers")
    assert_fails_everywhere(
        Job(**vars(job) | {"args": job.args | {"gradient_accumulation_steps": 1}}),
        3,
        *phrases,
        pp_degree=2,
        zero_stag=1,
    )


def test_memory_and_speed_reach_tensorboard_and_the_report(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    train(Job(config=JOB.config, args=dict(report_to=["tensorboard"])), 2, dict(tp_degree=2), tmp_path)
    tags = EventAccumulator(str(tmp_path / "board")).Reload().Tags()["scalars"]
    assert {"train/tokens_per_second", "train/peak_device_gib", "train/device_optimizer_gib"} <= set(tags)
    report = json.loads((tmp_path / "colo_memory.json").read_text())
    whole = 4 * sum(parameter.numel() for parameter in JOB.model().parameters())
    assert report["version"] == 1
    assert [0.48 < rank["device"]["parameters"] / whole < 0.55 for rank in report["ranks"]] == [True, True]
    table = capfd.readouterr().err
    assert "tp 2 x pp 1 x dp 1" in table
    assert "input_layernorm" in table


def test_the_launch_file_alone_turns_an_accelerator_on():
    def run():
        os.environ["COLO_PLUGIN_CONFIG"] = json.dumps({"tp_degree": 2})
        return len(Accelerator(cpu=True).prepare(JOB.model()).model.layers[0].mlp.up_proj.weight)

    assert on_ranks(2, run) == [40, 40]


def test_a_clash_with_another_sharding_tool_is_refused_with_the_other_mistakes(tmp_path):
    def run():
        args = TrainingArguments(str(tmp_path), use_cpu=True)
        args.deepspeed = "settings.json"
        with pytest.raises(Refusal, match=r"(?s)'zero_stage'.*DeepSpeed and ColoPlugin"):
            Trainer(JOB.model(), args, plugins=[ColoPlugin(zero_stag=1)])
        with pytest.raises(Refusal, match="FSDP and ColoPlugin"):
            Accelerator(fsdp_plugin=object(), plugins=[ColoPlugin()])

    on_ranks(1, run)


@pytest.mark.parametrize(
    ("job", "plugin", "phrase"),
    [
        (Job(args=dict(accelerator_config=dict(even_batches=False))), dict(zero_stage=1), "even_batches=False"),
        (
            Job(after=lambda t: t.model(torch.ones(1, 2).int(), output_attentions=True)),
            dict(tp_degree=2),
            "heads only",
        ),
    ],
    ids=["uneven batches", "attention maps"],
)
def test_what_a_layout_would_get_wrong_is_an_error_on_every_rank(job, plugin, phrase):
    assert_fails_everywhere(job, 2, phrase, **plugin)
