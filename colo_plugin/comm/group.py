"""A set of ranks and the collectives among them. A group of one rank needs no process group."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo_plugin.comm.window import Window

T = TypeVar("T")
Transfer = tuple[torch.Tensor, int]  # a tensor and the peer's world rank
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX
COMBINE: dict[Any, Callable[..., torch.Tensor]] = {SUM: torch.add, MAX: torch.maximum}
SHARED_MEMORY = "/dev/shm"


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class CommunicationError(RuntimeError):
    """A peer died, or did not answer in time."""


class Pending:
    """A collective in flight. It keeps its tensors alive until `wait`."""

    def __init__(self, group: Group, name: str, works: Sequence[Any] = ()) -> None:
        self.group, self.name, self.works = group, name, works

    def wait(self) -> None:
        works, self.works = self.works, ()
        if works:
            with self.group.waiting_for(self.name):
                for work in works:
                    work.wait()


class Group:
    """Tensors travel over `handle`. Small decisions travel over `host`, a gloo group, so they never stall a GPU.

    Inside one machine, collectives on host tensors take the `window` instead.
    """

    def __init__(self, name: str, ranks: Sequence[int], handle: Any = None, host: Any = None) -> None:
        self.name, self.ranks, self.handle, self.host = name, tuple(ranks), handle, host
        self.size, self.index = len(self.ranks), self.ranks.index(world_rank())
        self.seconds_waited = 0.0
        self.window: Window | None = None

    @classmethod
    def of(cls, process_group: Any = None) -> Group:
        """Wrap a torch process group; `None` is the world."""
        if isinstance(process_group, Group):
            return process_group
        if not dist.is_initialized():
            return cls("world", [0])
        handle = process_group or dist.group.WORLD
        return cls("given", dist.get_process_group_ranks(handle), handle, handle)

    def open_window(self, slot_bytes: int, timeout: float) -> None:
        """Let host tensors travel through shared memory, if all the ranks can reach it. Every rank calls it."""
        about, name, window = "setting up shared memory", None, None
        with suppress(OSError):
            name = tempfile.mkdtemp(prefix="colo-", dir=SHARED_MEMORY) if self.index == 0 else None
        try:
            if folder := self.share(name, about):
                with suppress(OSError):  # as on another machine
                    window = Window(Path(folder), self.size, self.index, slot_bytes, timeout)
            if not self.largest([window is None], about)[0] and window:
                window.connect()
                self.largest([0], about)
                self.window = window
        finally:
            if name:
                shutil.rmtree(name, ignore_errors=True)

    def on_host(self) -> Group:
        """The same ranks, with tensors too on the host's channel."""
        return Group(self.name, self.ranks, self.host, self.host)

    @contextmanager
    def waiting_for(self, operation: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            raise CommunicationError(
                f"Rank {world_rank()} waited for {operation} in the {self.name} group {list(self.ranks)}, "
                f"and a peer died or stopped answering: {error}"
            ) from error
        self.seconds_waited += time.perf_counter() - start

    def exchange(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], name: str = "a send or receive"
    ) -> Pending:
        """Start all the transfers as one batch, so that opposite ones cannot block each other under NCCL."""
        operations = [dist.P2POp(dist.irecv, t, peer, self.handle) for t, peer in receives if t.numel()]
        operations += [dist.P2POp(dist.isend, t, peer, self.handle) for t, peer in sends if t.numel()]
        with self.waiting_for(name):
            return Pending(self, name, dist.batch_isend_irecv(operations) if operations else ())

    def _start(
        self, name: str, tensor: torch.Tensor, by_window: Callable[[Window], Any], by_backend: Callable[[], Any]
    ) -> Pending:
        if self.size == 1:
            return Pending(self, name)
        window = self.window if tensor.is_cpu and tensor.is_contiguous() else None
        with self.waiting_for(name):
            return Pending(self, name, [by_window(window) if window else by_backend()])

    def all_reduce(self, tensor: torch.Tensor, op: Any = SUM) -> Pending:
        return self._all_reduce(tensor, op, self.handle, "an all-reduce")

    def _all_reduce(self, tensor: torch.Tensor, op: Any, handle: Any, name: str) -> Pending:
        return self._start(
            name,
            tensor,
            lambda window: window.all_reduce(tensor, COMBINE[op]),
            lambda: dist.all_reduce(tensor, op, handle, async_op=True),
        )

    def own_part(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.size, -1)[self.index]

    def reduce_scatter(self, flat: torch.Tensor) -> Pending:
        """Sum `flat` over the ranks into each one's `own_part`. The other parts are left undefined."""
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._start(
            "a reduce-scatter",
            flat,
            lambda window: window.reduce_scatter(flat),
            lambda: collective(self.own_part(flat), flat, group=self.handle, async_op=True),
        )

    def all_gather(self, flat: torch.Tensor) -> Pending:
        """Fill `flat` from each rank's `own_part`."""
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._start(
            "an all-gather",
            flat,
            lambda window: window.all_gather(flat),
            lambda: collective(flat, self.own_part(flat), group=self.handle, async_op=True),
        )

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        if self.size > 1:
            with self.waiting_for("a broadcast"):
                dist.broadcast(tensor, self.ranks[source], self.handle)
        return tensor

    def largest(self, values: Sequence[int], about: str) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        mine = torch.tensor(values, dtype=torch.int64)
        self._all_reduce(mine, MAX, self.host, f"agreement on {about}").wait()
        return mine.tolist()

    def share(self, value: T, about: str, source: int = 0) -> T:
        """One rank's Python value, on all of them."""
        box = [value]
        if self.size > 1:
            with self.waiting_for(about):
                dist.broadcast_object_list(box, self.ranks[source], self.host)
        return value if self.index == source else box[0]

    def collect(self, value: T, about: str) -> list[T]:
        """Every rank's Python value, on all of them."""
        values = [value] * self.size
        if self.size > 1:
            with self.waiting_for(about):
                dist.all_gather_object(values, value, self.host)
        return values

    @contextmanager
    def failing_together(self, about: str) -> Iterator[None]:
        """Run a block with no collectives in it. If it raises on any rank, it raises on all, with that cause."""
        try:
            yield
        except Exception as error:
            self.collect(f"{type(error).__name__}: {error}", about)
            raise
        for index, cause in enumerate(self.collect("", about)):
            if cause:
                raise RuntimeError(f"Rank {self.ranks[index]} failed while {about}. {cause}")
