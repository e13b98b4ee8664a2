"""Teaches `accelerate launch` the `--config` flag and the `colo:` section. Other launches run as they always did."""

from __future__ import annotations

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from colo_plugin.config import ENVIRONMENT_VARIABLE, Refusal, refuse
from colo_plugin.hf.bootstrap import launch_file
from colo_plugin.hf.bootstrap.launch_yaml import LaunchFile, read_launch_file
from colo_plugin.hf.devices import describe_shortage

_RIVALS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "use_megatron_lm": "MEGATRON_LM"}


def patch(launch: Any) -> None:
    make_parser, run = launch.launch_command_parser, launch.launch_command

    @functools.wraps(make_parser)
    def launch_command_parser(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
        parser = make_parser(*args, **kwargs)
        parser.add_argument("--config", dest="config_file", default=None, help="The same as --config_file.")
        return parser

    @functools.wraps(run)
    def launch_command(args: argparse.Namespace) -> Any:
        if not args.config_file and not os.path.isfile(launch.default_config_file):
            return run(args)
        try:
            file = read_launch_file(args.config_file or launch.default_config_file)
            is_ours = launch_file.is_for_the_plugin(file)
            if is_ours:
                _take_over(file, args)
        except Refusal as refusal:
            raise SystemExit(str(refusal)) from None
        if not is_ours:
            return run(args)
        with tempfile.TemporaryDirectory() as folder, _passing_on_sigterm():
            args.config_file = os.path.join(folder, "accelerate.yaml")
            Path(args.config_file).write_text(yaml.safe_dump(file.content))
            try:
                return run(args)
            except (ChildFailedError, subprocess.CalledProcessError) as error:
                raise _brief_exit(error) from None
            except SignalException as error:
                raise SystemExit(128 + error.sigval) from None

    launch.launch_command_parser, launch.launch_command = launch_command_parser, launch_command


@contextmanager
def _passing_on_sigterm() -> Iterator[None]:
    """The launcher of a lone rank would die and leave it behind. That of several sets a handler of its own."""

    def pass_on(*_: Any) -> None:
        ranks = psutil.Process().children()
        if not ranks:
            raise SystemExit(128 + signal.SIGTERM)
        for rank in ranks:
            rank.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _brief_exit(error: ChildFailedError | subprocess.CalledProcessError) -> SystemExit:
    """The launcher's own traceback would bury the rank's message."""
    if isinstance(error, ChildFailedError):
        rank, failure = error.get_first_failure()
        status = failure.exitcode
    else:
        rank, status = 0, error.returncode
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}; its message is above"
    print(f"[colo] Rank {rank} {how}.", file=sys.stderr)
    return SystemExit(128 - status if status < 0 else status)


def _take_over(file: LaunchFile, args: argparse.Namespace) -> None:
    """Check the file, hand the section to the ranks, and make the rest a launch that starts real ranks."""
    content = file.content
    for key in ("num_processes", "num_machines"):  # a flag beats the file
        if getattr(args, key):
            content[key] = getattr(args, key)
    problems = launch_file.settle(file)
    section = content.pop("colo", {})
    for flag, name in _RIVALS.items():
        if getattr(args, flag, False) or str(content.get("distributed_type")).upper() == name:
            problems.append(
                f"{file.at('colo')}: {name} and the colo: section both shard the model. "
                "Remove one; zero_stage replaces it."
            )
    num_gpus = _count_gpus(content, args)
    uses_cpu = not num_gpus or args.cpu or content.get("use_cpu") or content.get("distributed_type") == "MULTI_CPU"
    count = content.setdefault("num_processes", max(num_gpus, 1))
    num_machines = content.get("num_machines", 1)
    are_counts = type(count) is int and type(num_machines) is int and num_machines > 0
    if are_counts and not uses_cpu and count // num_machines > num_gpus:
        problems.append(
            f"{describe_shortage(count // num_machines, num_gpus)} Set num_processes: {num_gpus * num_machines} with "
            "degrees that fit (with none, the planner picks), or add --cpu to train on CPU ranks."
        )
    refuse(problems)
    # Only MULTI_GPU starts connected ranks. Told to use the CPU in this way, they connect over gloo.
    if uses_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
        args.cpu = content["use_cpu"] = count == 1
    content["distributed_type"] = "MULTI_GPU" if count > 1 else "NO"
    os.environ[ENVIRONMENT_VARIABLE] = json.dumps(section)


def _count_gpus(content: dict[str, Any], args: argparse.Namespace) -> int:
    """How many GPUs this machine's ranks will see."""
    num_visible = torch.cuda.device_count()
    if type(content.get("gpu_ids")) is int:  # YAML reads a lone id as a number, which accelerate cannot split
        content["gpu_ids"] = str(content["gpu_ids"])
    gpu_ids = args.gpu_ids or content.get("gpu_ids") or "all"
    if gpu_ids == "all" or not num_visible:
        return num_visible
    num_named = len({name.strip() for name in str(gpu_ids).split(",")} - {""})
    # The ids replace CUDA_VISIBLE_DEVICES, so they may name GPUs that it hides from the launcher.
    return num_named if "CUDA_VISIBLE_DEVICES" in os.environ else min(num_named, num_visible)
