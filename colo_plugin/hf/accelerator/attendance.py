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
_LEFT = "left"
_num_calls: Counter[tuple[int, str]] = Counter()  # by step and folder, since the main process may make more calls


class Attendance:
    """Of one call. Unless all ranks come in time, the main process saves alone, and late ranks add their files."""

    def __init__(self, mesh: ParallelMesh, step: int, folder: str) -> None:
        _num_calls[step, folder] += 1
        self.mesh = mesh
        self.of_step = dist.PrefixStore(f"colo-save-state/{step}", _get_default_store())
        self.store = dist.PrefixStore(f"{folder}/{_num_calls[step, folder]}", self.of_step)
        self.have_others_left = False  # they gave up on the main process, and write their files themselves

    def is_complete(self) -> bool:
        if self.mesh.world.index:
            self.store.add("arrived", 1)
            self._wait_for_main()
        else:
            deadline = time.monotonic() + SECONDS_TO_ARRIVE
            while self._count_missing() and time.monotonic() < deadline:
                time.sleep(0.01)
            self.store.compare_set("missing", "", str(self._count_missing()))
        missing = self._wait_for("missing")
        self.have_others_left = missing == _LEFT
        return missing == "0"

    def _wait_for_main(self) -> None:
        """Once it has saved this step elsewhere it may never come, since each rank may name a folder of its own."""
        started = busy_at = time.monotonic()
        with self.mesh.world.waiting_for("the main process's save_state"):
            while not self.store.check(["missing"]):
                now = time.monotonic()
                if not self.of_step.check(["alone"]) or self.of_step.get("alone") != b"done":
                    busy_at = now
                if now - busy_at > 2 * SECONDS_TO_ARRIVE or now - started > self.mesh.timeout.total_seconds():
                    self.store.compare_set("missing", "", _LEFT)
                time.sleep(0.01)

    def announce_start(self) -> None:
        self.of_step.set("alone", "writing")

    def _count_missing(self) -> int:
        return self.mesh.world.size - 1 - self.store.add("arrived", 0)

    def announce_folder(self, folder: str) -> None:
        """Empty if the save failed."""
        self.store.set("folder", folder)
        self.of_step.set("alone", "done")

    def wait_for_folder(self) -> str:
        return self._wait_for("folder")

    def _wait_for(self, key: str) -> str:
        with self.mesh.world.waiting_for("the main process's save_state"):
            self.store.wait([key], self.mesh.timeout)
            return self.store.get(key).decode()
