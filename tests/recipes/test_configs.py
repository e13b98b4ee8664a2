"""The files in configs/ go through accelerate's real launch command, up to the point where it would start ranks."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed.run
from accelerate.commands import launch

from benchmarks.config_sizes import CONFIGS, read_sizes
from colo_plugin.comm.dims import layout_problems
from colo_plugin.config import launch_section, read_settings


def launched(*arguments, num_gpus=16):
    """The machines, the ranks on each, torchrun's arguments and the plugin's settings."""
    found = []

    def record(args):
        settings, problems = read_settings(launch_section())
        machines, each = (
            (int(args.nnodes.split(":")[0]), int(args.nproc_per_node)) if hasattr(args, "nnodes") else (1, 1)
        )
        assert problems + layout_problems(settings, machines * each, each) == []
        args.on_cpu = os.environ.get("ACCELERATE_USE_CPU") == "true"
        found.append((machines, each, args, settings))

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch.cuda, "device_count", return_value=num_gpus),
        mock.patch.object(torch.distributed.run, "run", record),
        mock.patch.object(launch, "simple_launcher", record),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        launch.launch_command(launch.launch_command_parser().parse_args(list(map(str, arguments))))
    (result,) = found
    return result


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_each_file_launches_a_valid_layout_also_with_its_commented_settings_on(path, tmp_path):
    machines, each, *_ = launched("--config", path, "train.py")
    if count := re.search(r"^num_processes: (\d+)", path.read_text(), re.MULTILINE):
        assert machines * each == int(count[1])
    (tmp_path / path.name).write_text(re.sub(r"(?m)^  # (\w+:)", r"  \1", path.read_text()))
    launched("--config", tmp_path / path.name, "train.py")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_each_file_says_what_it_is_sized_for_on_as_many_gpus_as_it_launches(path):
    for size in read_sizes(path):
        machines, each, *_ = launched("--config", path, "train.py", num_gpus=min(size.num_gpus, 8))
        assert machines * each == size.num_gpus


def test_the_slurm_script_gives_each_machine_its_rank_and_keeps_arguments_whole(tmp_path):
    stand_ins = {
        "scontrol": "printf 'localhost\\nsecond\\n'",
        "srun": 'shift; for id in 0 1; do SLURM_NODEID=$id "$@"; done',
        "accelerate": "shift; printf '%s\\t' \"$@\"; echo",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = dict(SLURM_JOB_NODELIST="both", SLURM_JOB_NUM_NODES="2", SLURM_GPUS_ON_NODE="16", SLURM_JOB_ID="7")
    command = ["bash", CONFIGS / "slurm.sh", CONFIGS / "70b.yaml", "train.py", "--data", "my rows.csv"]
    output = subprocess.check_output(command, env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    assert len(output.splitlines()) == 2
    for number, line in enumerate(output.splitlines()):
        machines, each, args, settings = launched(*line.split("\t")[:-1])
        assert (machines, each, args.node_rank, settings.tp) == (2, 16, number, 8)
        assert "localhost" in (args.master_addr, args.rdzv_endpoint.partition(":")[0])
        assert args.training_script_args == ["--data", "my rows.csv"]


@pytest.mark.parametrize(
    ("text", "flags", "num_gpus", "phrases"),
    [
        ("num_processes: 2", [], 1, ["2 ranks have only 1 GPU.", "num_processes: 1", "--cpu"]),
        ("num_processes: 1", ["--num_processes", 4], 2, ["4 ranks have only 2 GPUs"]),
        ("num_processes: 16\nnum_machines: 2", [], 4, ["8 ranks have only 4 GPUs", "num_processes: 8"]),
        ("num_processes: 16\nnum_machines: 4", ["--num_machines", 2], 4, ["8 ranks have only 4 GPUs"]),
        ("num_processes: 2\ngpu_ids: 0", [], 8, ["only 1 GPU."]),
        ("num_processes: 4\ngpu_ids: all", ["--gpu_ids", "2,3"], 8, ["only 2 GPUs"]),
        ("num_processes: 2\ngpu_ids: 0,1", [], 1, ["only 1 GPU."]),
        ("num_processes: 2\nnum_machines: 0", [], 2, ["num_machines: 0 is not valid"]),
    ],
)
def test_more_ranks_than_gpus_are_refused_before_any_starts(text, flags, num_gpus, phrases, tmp_path):
    (tmp_path / "colo.yaml").write_text(f"{text}\ncolo: {{}}")
    with pytest.raises(SystemExit) as refusal:
        launched("--config", tmp_path / "colo.yaml", *flags, "train.py", num_gpus=num_gpus)
    assert [phrase for phrase in phrases if phrase not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("text", "flags", "num_gpus", "num_ranks", "on_cpu"),
    [
        ("num_processes: 2", [], 0, 2, True),
        ("num_processes: 2", ["--cpu"], 1, 2, True),
        ("num_processes: 2\nuse_cpu: true", [], 1, 2, True),
        ("num_processes: 2", [], 2, 2, False),
        ("num_processes: 4\nnum_machines: 2\nmachine_rank: 0", [], 2, 2, False),
        ("gpu_ids: 2,3", [], 8, 2, False),
        ("gpu_ids: 3", [], 8, 1, False),
    ],
)
def test_ranks_that_have_a_gpu_each_or_need_none_are_started(text, flags, num_gpus, num_ranks, on_cpu, tmp_path):
    (tmp_path / "colo.yaml").write_text(f"{text}\ncolo: {{}}")
    _, each, args, _ = launched("--config", tmp_path / "colo.yaml", *flags, "train.py", num_gpus=num_gpus)
    assert (each, args.on_cpu) == (num_ranks, on_cpu)


@pytest.mark.parametrize(("num_gpus", "num_ranks"), [(0, 2), (1, 1), (2, 2), (8, 2)])
def test_the_demo_launches_with_any_number_of_gpus(num_gpus, num_ranks, tmp_path):
    (tmp_path / "torch.py").write_text(f"class cuda:\n    device_count = lambda: {num_gpus}\n")
    (tmp_path / "bin").mkdir()
    stand_ins = {"python": f'PYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"', "accelerate": 'shift; echo "$@"'}
    for name, body in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    command = ["make", "--silent", "--no-print-directory", f"--old-file={tmp_path}/ready", f"VENV={tmp_path}", "demo"]
    flag, path, script = subprocess.check_output(command, cwd=CONFIGS.parent, text=True).split()
    _, each, args, _ = launched(flag, CONFIGS.parent / path, script, num_gpus=num_gpus)
    assert (each, args.on_cpu) == (num_ranks, num_gpus == 0)
