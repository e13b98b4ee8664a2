"""Runs a function on forked ranks of this machine, which spares each of them the seconds that imports take."""

from __future__ import annotations

import gc
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch


class RankFailed(RuntimeError):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(f"{kind}: {message}")
        self.kind, self.message = kind, message


def run_forked(num_ranks: int, job: Callable[[Path], Any], seconds: float) -> list[Any]:
    """Each rank's result. The job gets a scratch folder, and its output is discarded."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def main(rank: int, folder: Path) -> None:
        gc.freeze()  # or Trainer's collection would copy every inherited page
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        if num_ranks > 1:
            place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=num_ranks, LOCAL_WORLD_SIZE=num_ranks, MASTER_PORT=port)
            os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
        try:
            torch.save(job(folder), folder / f"{rank}.result")
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
        except Exception as error:
            (folder / f"{time.time_ns()}-{rank}.error").write_text(f"{type(error).__name__}\n{error}")
            os._exit(1)

    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=(r, folder)) for r in range(num_ranks)]
        for rank in ranks:
            rank.start()
        while (running := [r.sentinel for r in ranks if r.is_alive()]) and not any(r.exitcode for r in ranks):
            if not wait(running, deadline - time.monotonic()):
                break
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        for file in sorted(folder.glob("*.error")):
            kind, _, message = file.read_text().partition("\n")
            raise RankFailed(kind, message)
        if codes != [0] * num_ranks:
            raise RankFailed(
                *(("Crash", f"exit statuses {codes}") if any(codes) else ("Timeout", f"no end in {seconds} s"))
            )
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(num_ranks)]
