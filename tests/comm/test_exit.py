"""A script that ends right after a collective, as one does after saving, exits with status 0."""

import subprocess
import sys

import pytest

SCRIPT = """
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from colo_plugin.comm.connections import world_group


def run(rank, store):
    # On one core, the main thread overtakes gloo's threads, as it may on a busy machine.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    world = world_group(torch.device("cpu"), timedelta(seconds=60))
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        os.setpriority(os.PRIO_PROCESS, thread, 5)
    sys.setswitchinterval(10)
    world.all_gather_object("", "the end")
    sys.exit()


for attempt in range(4):
    ranks = [os.fork() or run(rank, f"{sys.argv[1]}/{attempt}") for rank in range(2)]
    print(*(os.waitpid(rank, 0)[1] for rank in ranks), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets threads' priorities")
def test_gloos_threads_do_not_abort_the_interpreters_shutdown(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["0"] * 8, result.stderr
