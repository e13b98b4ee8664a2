"""A set of ranks and the collectives among them. A group of one rank needs no process group."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo_plugin.comm import deadlock
from colo_plugin.comm import window as windows
from colo_plugin.comm.deadlock import DeadlockDetector, OutOfStep
from colo_plugin.comm.window import Window, other_operation

T = TypeVar("T")
Transfer = tuple[torch.Tensor, int]  # a tensor and the peer's world rank
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX
COMBINE: dict[Any, Callable[..., torch.Tensor]] = {SUM: torch.add, MAX: torch.maximum}
_FIRST_VALUES = 510  # over gloo every decision starts with this many, since it aborts on tensors of unequal size
_PIECE_BYTES = 2**21  # a long row's batch takes many, and a rank passes one on while the next arrives
_PAUSE_SHARE = 1 / 16  # of the time waited so far, which bounds what polling adds
_LONGEST_PAUSE = 0.005  # seconds
_CALL_IT_EVERYWHERE = "Call it on all ranks, outside any `if is_main_process:`, or call gather_model(model) first."


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class CommunicationError(RuntimeError):
    """A peer died, did not answer in time, or went on to another call."""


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


class Waiting:
    """Times a wait, tells the deadlock detector of it, and explains its failure.

    A layer may wait twenty times, so this is no generator, which would take the host longer.
    """

    def __init__(self, group: Group, operation: str) -> None:
        self.group = group
        self.operation = operation
        self.detector = group.channel.detector

    def __enter__(self) -> None:
        self.start = time.perf_counter()
        if self.detector:
            self.outer = self.detector.begin(self.operation)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.detector:
            self.detector.end(self.outer)
        if error is None:
            self.group.seconds_waited += time.perf_counter() - self.start
        elif isinstance(error, RuntimeError):
            raise CommunicationError(self.group.explain(self.operation, error)) from error


@dataclass(eq=False)
class Channel:
    """The connections among one set of ranks. All groups of those ranks share them."""

    device: dist.ProcessGroup | None = None  # for tensors: NCCL on GPUs
    host: dist.ProcessGroup | None = None  # gloo, so that a decision never stalls a GPU
    window: Window | None = None  # inside one machine, collectives on host tensors take this instead
    slot_bytes: int = 0  # the widest window that was tried
    name: str = ""  # the same on all of its ranks
    detector: DeadlockDetector | None = None
    num_started: int = 0  # collectives on tensors since the last decision


class Group:
    """A set of ranks in one role, such as tensor parallelism. A failed wait names the role and the operation.

    A decision is a collective on Python values. Its `about` must be the same text on all the ranks: they compare it,
    and how many collectives on tensors each has started, so a call that some ranks skip never pairs with their next.
    """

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
                    window = Window(Path(folder), self.size, self.index, slot_bytes, timeout, self.channel.detector)
            if not self.any(window is None, about) and window:
                window.connect()
                self.barrier(about)
                self.channel.window = window
        finally:
            if name:
                shutil.rmtree(name, ignore_errors=True)

    def on_host(self) -> Group:
        """The same ranks, with tensors too on the host's channel."""
        return Group(
            self.name, self.ranks, Channel(self.channel.host, self.channel.host, detector=self.channel.detector)
        )

    def waiting_for(self, operation: str) -> Waiting:
        return Waiting(self, operation)

    def explain(self, operation: str, error: RuntimeError) -> str:
        waited = f"Rank {world_rank()} waited for {operation} in the {self.name} group {list(self.ranks)}"
        if isinstance(error, OutOfStep):
            return f"{waited}. That needs every rank of the group, but {error}. {_CALL_IT_EVERYWHERE}"
        message = f"{waited}, and a peer died or stopped answering: {error}"
        if "timed out" in str(error).lower():
            return message
        return f"{message}\nIf the peer only reached its script's end: this needs every rank. {_CALL_IT_EVERYWHERE}"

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
        self.channel.num_started += 1
        window = self.channel.window if tensor.is_cpu and tensor.is_contiguous() else None
        with self.waiting_for(name):
            return Pending(self, name, [by_window(window) if window else by_backend()])

    def all_reduce(self, tensor: torch.Tensor, op: Any = SUM) -> Pending:
        return self._start(
            "an all-reduce",
            tensor,
            lambda window: window.all_reduce(tensor, COMBINE[op]),
            lambda: dist.all_reduce(tensor, op, self.channel.device, async_op=True),
        )

    def local_shard(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.size, -1)[self.index]

    def reduce_scatter(self, flat: torch.Tensor, out: torch.Tensor | None = None) -> Pending:
        """Sum `flat` over the ranks into `out`, or else into each one's `local_shard`, and leave the rest undefined."""
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        if self.size == 1 and out is not None:
            out.copy_(flat)
        return self._start(
            "a reduce-scatter",
            flat,
            lambda window: window.reduce_scatter(flat, out),
            lambda: collective(self._shard_or(out, flat), flat, group=self.channel.device, async_op=True),
        )

    def all_gather(self, flat: torch.Tensor, shard: torch.Tensor | None = None) -> Pending:
        """Fill `flat` from each rank's `shard`, or else from its `local_shard`."""
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        if self.size == 1 and shard is not None:
            flat.copy_(shard)
        return self._start(
            "an all-gather",
            flat,
            lambda window: window.all_gather(flat, shard),
            lambda: collective(flat, self._shard_or(shard, flat), group=self.channel.device, async_op=True),
        )

    def all_to_all(self, out: torch.Tensor, x: torch.Tensor, out_sizes: Sequence[int], sizes: Sequence[int]) -> Pending:
        """Send each rank its stretch of `x`, and fill `out` with theirs. Sizes are along dim 0, and may be 0."""
        if self.size == 1:
            out.copy_(x)
            return Pending(self, "an all-to-all")
        self.channel.num_started += 1
        with self.waiting_for("an all-to-all"):
            work = dist.all_to_all_single(out, x, list(out_sizes), list(sizes), self.channel.device, async_op=True)
        return Pending(self, "an all-to-all", [work])

    def _shard_or(self, given: torch.Tensor | None, flat: torch.Tensor) -> torch.Tensor:
        return self.local_shard(flat) if given is None else given

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        if self.size > 1:
            self.channel.num_started += 1
            with self.waiting_for("a broadcast"):
                dist.broadcast(tensor, self.ranks[source], self.channel.device)
        return tensor

    def all_reduce_max(self, values: Sequence[int], about: str) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        return self._decide(values, about, f"agreement on {about}")

    def require_all(self, call: str, flag: bool = False) -> bool:
        """Start a call that needs every rank of the group. It is one small message on the host.

        It waits for a rank that is at its own work. It raises if a rank is in another call or has exited, or if all
        ranks wait for each other. The same message tells whether any rank has set `flag`.
        """
        return bool(self._decide([flag], call, call)[0]) if self.size > 1 else flag

    def _decide(self, values: Sequence[int], subject: str, operation: str) -> list[int]:
        channel = self.channel
        label = f"{subject[:120]}\n{channel.num_started}"
        try:
            with self.waiting_for(operation):
                if channel.window is None:
                    return self._decide_over_gloo(values, label)
                mine = torch.tensor([0, *values], dtype=torch.int64, device="cpu")
                channel.window.all_reduce(mine, torch.maximum, label).wait()
                return mine.tolist()[1:]
        finally:
            channel.num_started = 0

    def _decide_over_gloo(self, values: Sequence[int], label: str) -> list[int]:
        host = self.channel.host
        checksum = zlib.crc32(f"{label} {len(values)}".encode())
        mine = torch.zeros(2 + max(len(values), _FIRST_VALUES), dtype=torch.int64, device="cpu")
        mine[: 2 + len(values)] = torch.tensor([checksum, -checksum, *values], device="cpu")
        first, rest = mine[: 2 + _FIRST_VALUES], mine[2 + _FIRST_VALUES :]
        self._wait_for_arrival(dist.all_reduce(first, MAX, host, async_op=True))
        if first[0] != -first[1]:
            labels = [label] * self.size
            dist.all_gather_object(labels, label, host)
            raise other_operation(label, next((theirs for theirs in labels if theirs != label), label))
        if rest.numel():
            dist.all_reduce(rest, MAX, host)
        return mine[2 : 2 + len(values)].tolist()

    def _wait_for_arrival(self, work: Any) -> None:
        """It polls, since torch does not say that a wait may be repeated once it has timed out."""
        start = checked = time.monotonic()
        while not work.is_completed():
            now = time.monotonic()
            time.sleep(min((now - start) * _PAUSE_SHARE, _LONGEST_PAUSE))
            if self.channel.detector and now > checked + deadlock.SAMPLE_SECONDS and not work.is_completed():
                self.channel.detector.check()
                checked = time.monotonic()
        work.wait()

    def any(self, flag: bool, about: str) -> bool:
        return bool(self.all_reduce_max([flag], about)[0])

    def barrier(self, about: str) -> None:
        self.all_reduce_max([0], about)

    def broadcast_object(self, value: T, about: str, source: int = 0) -> T:
        """One rank's Python value, on all of them."""
        if self.size == 1:
            return value
        packed = bytearray(pickle.dumps(value) if self.index == source else b"")
        (size,) = self._decide([len(packed)], about, about)
        packed = packed or bytearray(size)
        pieces = torch.frombuffer(packed, dtype=torch.uint8).split(_PIECE_BYTES)
        with self.waiting_for(about):
            works = [dist.broadcast(piece, self.ranks[source], self.channel.host, async_op=True) for piece in pieces]
        Pending(self, about, works).wait()
        return value if self.index == source else pickle.loads(packed)

    def scatter_object(self, values: Sequence[T] | None, about: str) -> T | None:
        """The first rank's Python values, one for each rank, or its `None` for all."""
        self.require_all(about)
        box: list[Any] = [None]
        given: Any = list(values or box * self.size) if self.index == 0 else None
        with self.waiting_for(about):
            dist.scatter_object_list(box, given, self.ranks[0], self.channel.host)
        return box[0]

    def all_gather_object(self, value: T, about: str) -> list[T]:
        """Every rank's Python value, on all of them."""
        return self._all_gather_object(value, about, about)

    def _all_gather_object(self, value: T, subject: str, about: str) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self._decide([], subject, about)
            with self.waiting_for(about):
                dist.all_gather_object(values, value, self.channel.host)
        return values

    @contextmanager
    def failing_together(self, about: str) -> Iterator[None]:
        """Run a block with no collectives in it. If it raises on any rank, it raises on all, with that cause."""
        subject = "a step that the ranks take together"  # `about` may name a rank's own folder
        try:
            yield
        except Exception as error:
            self._all_gather_object(f"{type(error).__name__}: {error}", subject, about)
            raise
        for index, cause in enumerate(self._all_gather_object("", subject, about)):
            if cause:
                raise RuntimeError(f"Rank {self.ranks[index]} failed while {about}. {cause}")
