"""`colo check`: prove the plugin on a shrunken copy of your model, on your hardware."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

# Counting GPUs in this way does not start CUDA, which forked ranks could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch
from transformers import AutoConfig

from colo_plugin.check.parity import Layout, check_config, default_layouts, shrink_layout
from colo_plugin.check.verdict import Outcome
from colo_plugin.comm.dims import layout_problems
from colo_plugin.config import refuse
from colo_plugin.hf.bootstrap.launch_file import read_layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--config", type=Path, help="a colo.yaml to check (default: each axis alone on two ranks)")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="the precision to train in"
    )


def _layout_in(path: Path) -> Layout:
    settings, (num_ranks,) = read_layout(path, "num_processes")
    refuse(layout_problems(settings, num_ranks))
    return shrink_layout(num_ranks, settings.as_section())


def run(args: argparse.Namespace) -> int:
    given = {str(args.config): _layout_in(args.config)} if args.config else None
    config = AutoConfig.from_pretrained(args.model)
    layouts = given or default_layouts(config)
    num_ranks = max(count for count, _ in layouts.values())
    num_gpus = torch.cuda.device_count()
    on_gpus = num_gpus >= num_ranks
    precision = "" if args.dtype == "float32" else f", in {args.dtype}"
    print(f"Checking a small copy of {args.model} on {'GPUs' if on_gpus else 'CPU ranks'}{precision}.", flush=True)
    if num_gpus and not on_gpus:
        print(f"Its {num_ranks} ranks would need a GPU each, and this machine has {num_gpus}.", flush=True)
    outcomes = []
    for name, verdict in check_config(config, layouts, on_gpus, getattr(torch, args.dtype)):
        print(f"{name}: {verdict.outcome}. {verdict.detail}", flush=True)
        outcomes.append(verdict.outcome)
    return int(Outcome.EXACT not in outcomes or not set(outcomes) <= {Outcome.EXACT, Outcome.REFUSED})
