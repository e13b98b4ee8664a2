"""The files in configs/ go through accelerate's real launch command, up to the point where it would start ranks."""

import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed.run
from accelerate.commands import launch

from colo_plugin.config import launch_section, read_settings

CONFIGS = Path(__file__).parents[2] / "configs"


def launched(*arguments):
    """The machines, the ranks on each, torchrun's arguments and the plugin's settings."""
    found = []

    def record(args):
        settings, problems = read_settings(launch_section())
        machines, each = (
            (int(args.nnodes.split(":")[0]), int(args.nproc_per_node)) if hasattr(args, "nnodes") else (1, 1)
        )
        assert problems + settings.layout_problems(machines * each, each) == []
        found.append((machines, each, args, settings))

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch.distributed.run, "run", record),
        mock.patch.object(launch, "simple_launcher", record),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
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
