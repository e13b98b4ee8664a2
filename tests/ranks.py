"""Runs a function on several ranks. They are forked after the slow imports, so a job takes a second or two."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch


class RanksFailed(Exception):
    """`errors` holds each failed rank's traceback."""

    def __init__(self, errors):
        super().__init__("\n".join(f"--- rank {rank}\n{text}" for rank, text in errors.items()))
        self.errors = errors


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(rank, count, port, folder, job, args, kwargs):
    gc.freeze()  # or Trainer's collection would copy every inherited page
    torch.set_num_threads(1)  # rebuilds the parent's thread pool, before loading threads can race to do so
    if count > 1:
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_PORT=port)
        os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
    try:
        torch.save(job(*args, **kwargs), folder / f"{rank}.result")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
    sys.stdout.flush()
    sys.stderr.flush()


def on_ranks(count, job, *args, seconds=120, **kwargs):
    """Each rank's result. The job sets up its own process group, as a Trainer or an Accelerator does."""
    with tempfile.TemporaryDirectory() as name:
        folder, port, fork = Path(name), free_port(), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_main, args=(r, count, port, folder, job, args, kwargs)) for r in range(count)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + seconds
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
        hung = [index for index, rank in enumerate(ranks) if rank.is_alive()]
        for rank in ranks:
            rank.kill()
            rank.join()
        errors = {int(file.stem): file.read_text() for file in sorted(folder.glob("*.error"))}
        assert not hung, f"ranks {hung} hung. Errors: {errors}"
        errors = {index: f"exit {rank.exitcode}" for index, rank in enumerate(ranks) if rank.exitcode} | errors
        if errors:
            raise RanksFailed(errors)
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(count)]


def on_connected_ranks(count, job, *args, **kwargs):
    """The same, with a gloo world already set up."""

    def connected():
        if count > 1:
            torch.distributed.init_process_group("gloo")
        return job(*args, **kwargs)

    return on_ranks(count, connected)
