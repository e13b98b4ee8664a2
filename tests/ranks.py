"""Runs a function on several ranks. They are forked after the slow imports, so a job takes a second or two."""

import gc
import importlib
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch


class RanksFailed(Exception):
    """`errors` holds each failed rank's traceback."""

    def __init__(self, errors):
        super().__init__("\n".join(f"--- rank {rank}\n{text}" for rank, text in errors.items()))
        self.errors = errors


def free_port():
    """From below the range that the system hands out, so that other jobs do not get it while a launcher starts."""
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def _serve_store_on(listener):
    """The port is open before any rank starts, so no other job takes it, and no rank sleeps before a second try."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    rendezvous.TCPStore = partial(rendezvous.TCPStore, master_listen_fd=listener.detach())


def _main(rank, count, listener, folder, job, args, kwargs):
    gc.freeze()  # or Trainer's collection would copy every inherited page
    torch.set_num_threads(1)  # rebuilds the parent's thread pool, before loading threads can race to do so
    if count > 1:
        port = listener.getsockname()[1]
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_PORT=port)
        os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
        if rank == 0:
            _serve_store_on(listener)
    listener.close()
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
        folder, fork = Path(name), multiprocessing.get_context("fork")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            shared = (count, listener, folder, job, args, kwargs)
            ranks = [fork.Process(target=_main, args=(index, *shared)) for index in range(count)]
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
