"""Runs a function on ranks that each have a GPU, real or virtual."""

import functools
import os
import sys

import pytest
import torch

from colo_plugin.ops.compiled import Kernel
from tests.cuda import hub_kernels
from tests.ranks import on_ranks

# The worker has loaded it if there are no real GPUs. Importing it here would be too late.
virtual_gpu = sys.modules.get("tests.virtual_gpu")


def require_gpus(count):
    if not virtual_gpu and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs, and there are {torch.cuda.device_count()}")


def show_gpus(count):
    """Call it first in a forked process. A lone Trainer would use every GPU that it sees."""
    if virtual_gpu:
        virtual_gpu.start(gpus=count)
    else:
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names.split(",")[:count])


def has_used_gpu():
    if virtual_gpu:
        return virtual_gpu.run.counts["kernels"] > 0
    return torch.cuda.is_initialized() and torch.cuda.memory_stats()["allocation.all.allocated"] > 0


def watched(num_gpus, job):
    """The job for a forked process. It also fails on a race, on a kernel's fault, and if it never used the GPU."""

    @functools.wraps(job)
    def run(*args):
        show_gpus(num_gpus)
        hub_kernels.use_stand_ins()
        Kernel.compiles = False  # it takes each rank seconds, so only test_fused_kernels.py does it
        result = job(*args)
        faults = [*hub_kernels.faults, *(virtual_gpu.run.races if virtual_gpu else ())]
        assert not faults, "\n".join(faults)
        assert has_used_gpu(), "it never used the GPU"
        return result

    return run


def on_gpus(num_ranks, job, *args):
    """Each rank's result, which must hold no GPU tensor. The test skips if there are too few GPUs."""
    require_gpus(num_ranks)
    return on_ranks(num_ranks, watched(num_ranks, job), *args, seconds=300)
