"""`colo check`: prove the plugin on a shrunken copy of your model, on your hardware."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

# Counting GPUs in this way does not start CUDA, which forked ranks could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch
from transformers import AutoConfig

from colo_plugin.check.parity import DEFAULT_LAYOUTS, Outcome, check_config
from colo_plugin.config import read_settings, refuse
from colo_plugin.hf.bootstrap.launch import read_launch_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--config", type=Path, help="a colo.yaml to check (default: tp, pp and ZeRO-3 on two ranks)")


def _layout_in(path: Path) -> tuple[int, dict[str, Any]]:
    content = read_launch_file(path)
    if not isinstance(content.get("colo"), dict):
        raise ValueError(f"{path} is missing, is not YAML, or has no colo: section with settings.")
    settings, problems = read_settings(content["colo"])
    num_ranks = content.get("num_processes", 1)
    if type(num_ranks) is not int or num_ranks < 1:
        refuse([*problems, f"num_processes: {num_ranks!r} is not valid. Give a whole number, 1 or more."])
    refuse(problems + settings.layout_problems(num_ranks))
    # Two replicas show all that more would. A cut that was chosen for the full depth does not fit the small copy.
    section = {"tp_degree": 1} | settings.as_section()
    section.pop("pp_cuts", None)
    return min(num_ranks, 2 * settings.tp * settings.pp), section


def run(args: argparse.Namespace) -> int:
    layouts = {str(args.config): _layout_in(args.config)} if args.config else DEFAULT_LAYOUTS
    num_ranks, num_gpus = max(count for count, _ in layouts.values()), torch.cuda.device_count()
    print(f"Checking a small copy of {args.model} on {'GPUs' if num_gpus >= num_ranks else 'CPU ranks'}.", flush=True)
    outcomes = []
    for name, verdict in check_config(AutoConfig.from_pretrained(args.model), layouts, on_gpus=num_gpus >= num_ranks):
        print(f"{name}: {verdict.outcome}. {verdict.detail}", flush=True)
        outcomes.append(verdict.outcome)
    return int(Outcome.EXACT not in outcomes or not set(outcomes) <= {Outcome.EXACT, Outcome.REFUSED})
