"""Launch files as people type them, and the ways to start the launcher."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands import launch

from colo_plugin.config import ENVIRONMENT_VARIABLE, Refusal
from colo_plugin.hf.bootstrap.launch_file import read_layout

SECTION = "num_processes: 1\ncolo:\n  zero_stage: 1\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the launcher up to the point where it would start the rank, and returns the rank's environment."""

    def start(text, name="colo.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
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
        ("# to do", "colo.yaml is empty"),
        ("\n- colo", "line 2: no 'key: value' lines"),
        ("colo:\n\tzero_stage: 1", "line 2 is not valid YAML.*Use spaces, not tabs"),
        (SECTION + "    tp_degree: 1", "line 4 is not valid YAML.*Line up the keys"),
        (SECTION + " tp_degree: 1", "line 4 is not valid YAML.*Line up the keys"),
        (SECTION + "  placement: 'cpu\n", "from line 4.*Close the quote"),
        (SECTION + "---\ncolo:", "line 4 .*second document"),
        ((SECTION + "# caf\xe9 au lait").encode("cp1252"), "line 4: .*UTF-8"),
        (SECTION.replace("colo", "Colo"), "line 2: 'Colo' is not a known key. Did you mean 'colo'"),
        (SECTION + "  Tp_degree: 1", "line 4: 'Tp_degree' is not a known key. Did you mean 'tp_degree'"),
        (SECTION + "num_proceses: 1", "line 4: .*Did you mean 'num_processes'"),
        (SECTION + "colo:\n  tp_degree: 1", "colo: twice, on lines 2 and 4"),
        (SECTION + "  zero_stage: 3", "zero_stage: twice, on lines 3 and 4"),
        (SECTION + "  device_memory: 1e999", "line 4: device_memory: '1e999' is not a size"),
        (SECTION + "  device_memory: 80", "line 4: .*read as bytes. Add a unit"),
        (SECTION + "  placement: off", "line 4: placement: .*Choose from.*unquoted off as a boolean"),
        (SECTION + "  pp_cuts: [4, 010]", "line 4: YAML reads 010 as 8"),
        (SECTION + "  mixed_precision: bf16", "line 4: mixed_precision is one of accelerate's keys"),
        (SECTION + "tp_degree: 1", "line 4: tp_degree .*Indent it under colo:"),
        (SECTION + "dynamo_config:\n  tp_degree: 1", "line 5: tp_degree is indented under dynamo_config"),
        ("dynamo_config:\n  colo:\n    zero_stage: 1", "line 2: colo: is indented under dynamo_config"),
        ("colo: off", "line 1: colo: must hold indented settings"),
        ("colo:\n  zero_stage:1", "line 1: .*a space after the colon"),
        ("colo:\nnum_processes: two", "line 2: num_processes: 'two' is not valid"),
        (SECTION + "mixed_precision: bfloat16", "line 4: .*Choose from no, fp16, bf16"),
        (SECTION + "use_cpu: 'false'", "line 4: use_cpu: 'false' is not valid"),
        (SECTION + "gpu_ids: [0, 1]", "line 4: .*ids with commas"),
    ],
)
def test_the_launcher_and_the_colo_command_name_a_mistake_with_its_file_and_line(start, tmp_path, text, cause):
    with pytest.raises(SystemExit, match=cause) as launched:
        start(text)
    assert "colo.yaml" in str(launched.value)
    with pytest.raises(Refusal, match=cause):
        read_layout(tmp_path / "colo.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(start, encoding):
    environment = start((SECTION + "  device_memory: 80G").replace("\n", "\r\n").encode(encoding))
    assert json.loads(environment[ENVIRONMENT_VARIABLE]) == {"zero_stage": 1, "device_memory": "80G"}


def test_a_setting_with_no_value_is_left_unset_aloud(start, caplog):
    start(SECTION + "  placement:")
    assert "line 4: placement has no value" in caplog.text


def test_a_missing_file_is_named_without_a_traceback(tmp_path):
    args = launch.launch_command_parser().parse_args(["--config", str(tmp_path / "none.yaml"), "train.py"])
    with pytest.raises(SystemExit, match=r"none\.yaml is missing"):
        launch.launch_command(args)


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
