"""Finds ranks that would share a GPU, before NCCL fails on them with an error that names no fix."""

from __future__ import annotations

import os
import re
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

SECONDS_FOR_PEERS = 60.0
_POLL_SECONDS = 0.02
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


def describe_shortage(num_ranks: int, num_gpus: int) -> str:
    gpus = "1 GPU" if num_gpus == 1 else f"{num_gpus} GPUs"
    return f"Each rank needs a GPU of its own, but this machine's {num_ranks} ranks have only {gpus}."


def gpu_problems(device: torch.device) -> list[str]:
    """A problem if this machine's ranks would share a GPU. It uses no collective, and may be called again."""
    if device.type != "cuda" or not dist.is_initialized() or dist.get_world_size() == 1:
        return []
    num_ranks, num_gpus = _count_ranks_and_gpus(device)
    if num_ranks <= num_gpus:
        return []
    return [
        f"{describe_shortage(num_ranks, num_gpus)} Launch at most {num_gpus} on it (torchrun's --nproc_per_node) with "
        "degrees that fit, or train on CPU ranks with use_cpu=True (cpu=True for an Accelerator)."
    ]


def _count_ranks_and_gpus(device: torch.device) -> tuple[int, int]:
    num_visible = torch.cuda.device_count()
    num_ranks = _ranks_on_this_machine()
    if num_ranks is None:
        num_ranks = int(os.environ.get("LOCAL_RANK", 0)) + 1  # at least
        if num_visible > 1:
            return num_ranks, num_visible
        num_awaited = 1  # of two ranks on one GPU, the later one notices
    elif num_ranks <= num_visible or (num_visible > 1 and "CUDA_VISIBLE_DEVICES" not in os.environ):
        return num_ranks, num_visible
    else:
        num_awaited = num_ranks
    # A launcher may show each rank only its own GPUs, as Slurm's --gpus-per-task does.
    gpu_of_rank = _exchange_gpus(device, num_awaited)
    return len(gpu_of_rank), len(set(gpu_of_rank.values()))


def _ranks_on_this_machine() -> int | None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        counts = _slurm_tasks_per_machine()
        if sum(counts) == dist.get_world_size():  # otherwise a task is a launcher, not a rank
            return counts[int(os.environ.get("SLURM_NODEID", 0))]
    return next((int(os.environ[name]) for name in _LOCAL_SIZE_VARIABLES if name in os.environ), None)


def _slurm_tasks_per_machine() -> list[int]:
    """Slurm writes 4, 4, 4, 2 as "4(x3),2"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _exchange_gpus(device: torch.device, num_awaited: int) -> dict[str, str]:
    """The UUID of each rank's GPU on this machine. Other machines may not ask at all, so nothing waits for them."""
    store: Any = dist.distributed_c10d._get_default_store()
    # torchrun keeps its store over a restart, which may number the ranks anew.
    key = f"colo/gpus/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{socket.gethostname()}"
    rank = str(dist.get_rank())
    store.append(key, f"{rank}={torch.cuda.get_device_properties(device).uuid} ")
    deadline = time.monotonic() + SECONDS_FOR_PEERS
    while True:
        entries = [entry.partition("=") for entry in store.get(key).decode().split()]
        gpu_of_rank = {owner: uuid for owner, _, uuid in entries}
        has_waited_before = sum(owner == rank for owner, _, _ in entries) > 1
        # A rank that comes after the deadline still sees every entry, and refuses for all.
        if len(gpu_of_rank) >= num_awaited or has_waited_before or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    store.set(f"{key}/read/{rank}", "")
    if rank == "0" and len(set(gpu_of_rank.values())) < len(gpu_of_rank):
        # This rank is about to refuse, and the store may end with it before the others have read why.
        with suppress(dist.DistError):
            store.wait([f"{key}/read/{owner}" for owner in gpu_of_rank], timedelta(seconds=SECONDS_FOR_PEERS))
    return gpu_of_rank
