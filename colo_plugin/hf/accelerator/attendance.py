"""Tells whether all ranks call `save_state`, or the main process alone, as stock allows where nothing is split.

It goes through torch's store, because a collective would need the ranks that may not come.
"""

from __future__ import annotations

import time
from collections import Counter

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from colo_plugin.comm.mesh import ParallelMesh

SECONDS_TO_ARRIVE = 2.0
_num_calls: Counter[int] = Counter()  # by step, since the main process may have made more calls than the others


class Attendance:
    """Of one call. Unless all ranks come in time, the main process saves alone, and late ranks add their files."""

    def __init__(self, mesh: ParallelMesh, step: int) -> None:
        _num_calls[step] += 1
        self.mesh = mesh
        self.store = dist.PrefixStore(f"colo-save-state/{step}/{_num_calls[step]}", _get_default_store())

    def is_complete(self) -> bool:
        if self.mesh.world.index:
            self.store.add("arrived", 1)
        else:
            deadline = time.monotonic() + SECONDS_TO_ARRIVE
            while self._count_missing() and time.monotonic() < deadline:
                time.sleep(0.01)
            self.store.set("missing", str(self._count_missing()))
        return self._wait_for("missing") == "0"

    def _count_missing(self) -> int:
        return self.mesh.world.size - 1 - self.store.add("arrived", 0)

    def announce_folder(self, folder: str) -> None:
        """Empty if the save failed."""
        self.store.set("folder", folder)

    def wait_for_folder(self) -> str:
        return self._wait_for("folder")

    def _wait_for(self, key: str) -> str:
        with self.mesh.world.waiting_for("the main process's save_state"):
            self.store.wait([key], self.mesh.timeout)
            return self.store.get(key).decode()
