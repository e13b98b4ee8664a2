"""A set of ranks and the collectives among them. A group of one rank needs no process group."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo_plugin.comm import window as windows
from colo_plugin.comm.window import Window

T = TypeVar("T")
Transfer = tuple[torch.Tensor, int]  # a tensor and the peer's world rank
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX
COMBINE: dict[Any, Callable[..., torch.Tensor]] = {SUM: torch.add, MAX: torch.maximum}
_ARRIVAL_TAG = 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class CommunicationError(RuntimeError):
    """A peer died, or did not answer in time."""


class Pending:
    """Transfers in flight. It keeps their tensors alive until `wait`."""

    def __init__(self, group: Group, name: str, works: Sequence[Any] = ()) -> None:
        self.group = group
        self.name = name
        self.works = list(works)

    def join(self, other: Pending) -> None:
        self.works += other.works

    def wait(self) -> None:
        works, self.works = self.works, []
        if works:
            with self.group.waiting_for(self.name):
                for work in works:
                    work.wait()


@dataclass(eq=False)
class Channel:
    """The connections among one set of ranks. All groups of those ranks share them."""

    device: dist.ProcessGroup | None = None  # for tensors: NCCL on GPUs
    host: dist.ProcessGroup | None = None  # gloo, so that a decision never stalls a GPU
    window: Window | None = None  # inside one machine, collectives on host tensors take this instead
    slot_bytes: int = 0  # the widest window that was tried


class Group:
    """A set of ranks in one role, such as tensor parallelism. A failed wait names the role and the operation."""

    def __init__(self, name: str, ranks: Sequence[int], channel: Channel | None = None) -> None:
        self.name = name
        self.ranks = tuple(ranks)
        self.channel = channel or Channel()
        self.size = len(self.ranks)
        self.index = self.ranks.index(world_rank())
        self.seconds_waited = 0.0

    @classmethod
    def of(cls, process_group: Any = None) -> Group:
        """Wrap a torch process group; `None` is the world."""
        if isinstance(process_group, Group):
            return process_group
        if not dist.is_initialized():
            return cls.alone()
        handle = process_group or dist.group.WORLD
        return cls("given", dist.get_process_group_ranks(handle), Channel(handle, handle))

    @classmethod
    def alone(cls) -> Group:
        return cls("one-rank", [world_rank()])

    def open_window(self, slot_bytes: int, timeout: float) -> None:
        """Let host tensors travel through shared memory, if all the ranks can reach it. Every rank calls it."""
        if self.size == 1 or slot_bytes <= self.channel.slot_bytes:
            return
        self.channel.slot_bytes = slot_bytes
        about = "setting up shared memory"
        name = None
        window = None
        with suppress(OSError):
            name = tempfile.mkdtemp(prefix="colo-", dir=windows.SHARED_MEMORY) if self.index == 0 else None
        try:
            if folder := self.broadcast_object(name, about):
                with suppress(OSError):  # as on another machine
                    window = Window(Path(folder), self.size, self.index, slot_bytes, timeout)
            if not self.any(window is None, about) and window:
                window.connect()
                self.barrier(about)
                self.channel.window = window
        finally:
            if name:
                shutil.rmtree(name, ignore_errors=True)

    def on_host(self) -> Group:
        """The same ranks, with tensors too on the host's channel."""
        return Group(self.name, self.ranks, Channel(self.channel.host, self.channel.host))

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
        operations = [dist.P2POp(dist.irecv, t, peer, self.channel.device) for t, peer in receives if t.numel()]
        operations += [dist.P2POp(dist.isend, t, peer, self.channel.device) for t, peer in sends if t.numel()]
        with self.waiting_for(name):
            return Pending(self, name, dist.batch_isend_irecv(operations) if operations else ())

    def _start(
        self, name: str, tensor: torch.Tensor, by_window: Callable[[Window], Any], by_backend: Callable[[], Any]
    ) -> Pending:
        if self.size == 1:
            return Pending(self, name)
        window = self.channel.window if tensor.is_cpu and tensor.is_contiguous() else None
        with self.waiting_for(name):
            return Pending(self, name, [by_window(window) if window else by_backend()])

    def all_reduce(self, tensor: torch.Tensor, op: Any = SUM) -> Pending:
        return self._all_reduce(tensor, op, self.channel.device, "an all-reduce")

    def _all_reduce(self, tensor: torch.Tensor, op: Any, handle: Any, name: str) -> Pending:
        return self._start(
            name,
            tensor,
            lambda window: window.all_reduce(tensor, COMBINE[op]),
            lambda: dist.all_reduce(tensor, op, handle, async_op=True),
        )

    def local_shard(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.size, -1)[self.index]

    def reduce_scatter(self, flat: torch.Tensor) -> Pending:
        """Sum `flat` over the ranks into each one's `local_shard`. The other parts are left undefined."""
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._start(
            "a reduce-scatter",
            flat,
            lambda window: window.reduce_scatter(flat),
            lambda: collective(self.local_shard(flat), flat, group=self.channel.device, async_op=True),
        )

    def all_gather(self, flat: torch.Tensor) -> Pending:
        """Fill `flat` from each rank's `local_shard`."""
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._start(
            "an all-gather",
            flat,
            lambda window: window.all_gather(flat),
            lambda: collective(flat, self.local_shard(flat), group=self.channel.device, async_op=True),
        )

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        if self.size > 1:
            with self.waiting_for("a broadcast"):
                dist.broadcast(tensor, self.ranks[source], self.channel.device)
        return tensor

    def all_reduce_max(self, values: Sequence[int], about: str) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        mine = torch.tensor(values, dtype=torch.int64)
        self._all_reduce(mine, MAX, self.channel.host, f"agreement on {about}").wait()
        return mine.tolist()

    def any(self, flag: bool, about: str) -> bool:
        return bool(self.all_reduce_max([flag], about)[0])

    def barrier(self, about: str) -> None:
        self.all_reduce_max([0], about)

    def monitored_barrier(self, timeout: timedelta, about: str) -> None:
        """A barrier that some ranks may never reach. Its tag keeps it from being taken for their next collective."""
        host = self.channel.host
        if host is None:
            return
        peers = range(1, self.size) if self.index == 0 else [0]
        steps = (host.recv, host.send) if self.index == 0 else (host.send, host.recv)
        with self.waiting_for(about):
            for step in steps:
                for work in [step([torch.zeros(1, device="cpu")], peer, _ARRIVAL_TAG) for peer in peers]:
                    work.wait(timeout)

    def broadcast_object(self, value: T, about: str, source: int = 0) -> T:
        """One rank's Python value, on all of them."""
        box = [value]
        if self.size > 1:
            with self.waiting_for(about):
                dist.broadcast_object_list(box, self.ranks[source], self.channel.host)
        return value if self.index == source else box[0]

    def all_gather_object(self, value: T, about: str) -> list[T]:
        """Every rank's Python value, on all of them."""
        values = [value] * self.size
        if self.size > 1:
            with self.waiting_for(about):
                dist.all_gather_object(values, value, self.channel.host)
        return values

    @contextmanager
    def failing_together(self, about: str) -> Iterator[None]:
        """Run a block with no collectives in it. If it raises on any rank, it raises on all, with that cause."""
        try:
            yield
        except Exception as error:
            self.all_gather_object(f"{type(error).__name__}: {error}", about)
            raise
        for index, cause in enumerate(self.all_gather_object("", about)):
            if cause:
                raise RuntimeError(f"Rank {self.ranks[index]} failed while {about}. {cause}")
