"""This rank's share of its machine's cores and memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from colo_plugin.config import format_bytes, refuse

_SPARE_SHARE = 0.02  # of the host's memory, for everything else that runs


def num_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _share_of_cores(num_ranks: int) -> int:
    allowed = num_usable_cores()
    return max(min(allowed, (psutil.cpu_count(logical=False) or allowed) // num_ranks), 1)


def num_host_threads(num_ranks: int) -> int:
    """Launchers set `OMP_NUM_THREADS=1` unasked. Any other number is the user's or torch's choice."""
    return torch.get_num_threads() if torch.get_num_threads() > 1 else _share_of_cores(num_ranks)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def require_host_memory(nbytes: int, num_ranks: int, what: str) -> None:
    """Against all of the machine's memory, since what is free now says little about the first step."""
    total = psutil.virtual_memory().total
    if nbytes * num_ranks > total:
        each = f" ({format_bytes(nbytes)} for each of its {num_ranks} ranks)" * (num_ranks > 1)
        refuse([
            f"Offloading {what} needs at least {format_bytes(nbytes * num_ranks)} of host memory{each}, and this "
            f"machine has {format_bytes(total)}. Use LoRA, placement='auto', zero_stage=3, or more machines or memory."
        ])  # fmt: skip


def require_free_host_memory(nbytes: int, held: int, num_ranks: int) -> None:
    """Before more activations are pinned beside the `held` bytes. Otherwise the kernel would kill a rank unheard."""
    memory = psutil.virtual_memory()
    if nbytes * num_ranks > memory.available - memory.total * _SPARE_SHARE:
        each = f" on each of {num_ranks} ranks" * (num_ranks > 1)
        raise MemoryError(
            f"out of host memory: offloaded activations hold {format_bytes(held)} and need {format_bytes(nbytes)} "
            f"more{each}, but only {format_bytes(memory.available)} of this machine's {format_bytes(memory.total)} "
            "are free. Use shorter rows, a smaller microbatch, placement='auto', or cp_degree over more machines."
        )
