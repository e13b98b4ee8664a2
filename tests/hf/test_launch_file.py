"""Launch files as people type them, and the ways to start the launcher."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands import launch

from colo_plugin.config import ENVIRONMENT_VARIABLE

SECTION = "num_processes: 1\ncolo:\n  zero_stage: 1\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the launcher up to the point where it would start the rank, and returns the rank's environment."""

    def start(text, name="colo.yaml"):
        (tmp_path / name).write_text(text)
        launch.launch_command(launch.launch_command_parser().parse_args(["--config", str(tmp_path / name), "train.py"]))
        return environments.pop()

    environments = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(
        launch, "simple_launcher", lambda args: environments.append(launch.prepare_simple_launcher_cmd_env(args)[1])
    )
    return start


@pytest.mark.parametrize(
    "lines", ["mixed_precision: no", "dynamo_backend: NO", "dynamo_config:\n  dynamo_backend: no", "use_cpu: yes"]
)
def test_an_unquoted_yes_or_no_means_what_it_says(start, lines):
    environment = start(SECTION + lines)
    assert (environment["ACCELERATE_MIXED_PRECISION"], environment["ACCELERATE_DYNAMO_BACKEND"]) == ("no", "NO")
    assert json.loads(environment[ENVIRONMENT_VARIABLE]) == {"zero_stage": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "colo.yaml is empty"),
        ("- colo", "no 'key: value' lines"),
        ("colo:\n\tzero_stage: 1", "not valid YAML.*line 2"),
        (SECTION.replace("colo", "Colo"), "'Colo' is not a known key. Did you mean 'colo'"),
        (SECTION + "colo:\n  tp_degree: 1", "colo: twice, on lines 2 and 4"),
        (SECTION + "  zero_stage: 3", "zero_stage: twice, on lines 3 and 4"),
        (SECTION + "  device_memory: 1e999", "device_memory: '1e999' is not a size"),
        (SECTION + "  mixed_precision: bf16", "mixed_precision is one of accelerate's keys"),
        ("colo:\nzero_stage: 1", "Indent it under colo:"),
        ("dynamo_config:\n  colo:\n    zero_stage: 1", "colo: is indented under dynamo_config"),
        ("colo: off", "must hold indented settings"),
        (SECTION + "mixed_precision: bfloat16", "Choose from no, fp16, bf16"),
        (SECTION + "use_cpu: 'false'", "use_cpu: 'false' is not valid"),
        (SECTION + "gpu_ids: [0, 1]", "ids with commas"),
    ],
)
def test_a_mistake_is_named(start, text, cause):
    with pytest.raises(SystemExit, match=cause):
        start(text)


def test_a_file_that_is_not_for_the_plugin_launches_as_it_always_did(start):
    assert ENVIRONMENT_VARIABLE not in start("distributed_type: 'NO'\ndebug: false\ndebug: false")
    assert ENVIRONMENT_VARIABLE not in start(json.dumps({"distributed_type": "NO"}, indent="\t"), "stock.json")


RANK = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
print(os.environ["COLO_PLUGIN_CONFIG"], flush=True)
time.sleep(60)
"""


def test_python_m_launches_with_the_section_and_passes_sigterm_on_to_a_lone_rank(tmp_path):
    (tmp_path / "colo.yaml").write_text(SECTION)
    (tmp_path / "train.py").write_text(RANK)
    root = Path(__file__).parents[2]
    # An editable install keeps a copy of the boot file, which may be older.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "boot"), str(root)])}
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config", "colo.yaml", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as launcher:
        assert json.loads(launcher.stdout.readline()) == {"zero_stage": 1}
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait() == 143
