"""A set of ranks and the collectives among them. A group of one rank needs no process group."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
Transfer = tuple[torch.Tensor, int]  # a tensor and the peer's world rank
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class CommunicationError(RuntimeError):
    """A peer died, or did not answer in time."""


class Pending:
    """A collective in flight. It keeps its tensors alive until `wait`."""

    def __init__(self, group: Group, name: str, works: Sequence[Any] = (), then: Callable[[], Any] | None = None):
        self.group, self.name, self.works, self.then = group, name, works, then

    def wait(self) -> None:
        works, then, self.works, self.then = self.works, self.then, (), None
        if works:
            with self.group.waiting_for(self.name):
                for work in works:
                    work.wait()
        if then:
            then()


class Group:
    """Tensors travel over `handle`. Small decisions travel over `host`, a gloo group, so they never stall a GPU."""

    def __init__(self, name: str, ranks: Sequence[int], handle: Any = None, host: Any = None) -> None:
        self.name, self.ranks, self.handle, self.host = name, tuple(ranks), handle, host
        self.size, self.index = len(self.ranks), self.ranks.index(world_rank())
        self.seconds_waited = 0.0
        self.empty_like: Callable[[torch.Tensor], torch.Tensor] = torch.empty_like  # a heavy user may pool them
        # Gloo's own reduce-scatter and all-gather are about four times slower than sends with a local add.
        self.prefers_exchanges = self.size > 1 and dist.get_backend(handle) == "gloo"

    @classmethod
    def of(cls, process_group: Any = None) -> Group:
        """Wrap a torch process group; `None` is the world."""
        if isinstance(process_group, Group):
            return process_group
        if not dist.is_initialized():
            return cls("world", [0])
        handle = process_group or dist.group.WORLD
        return cls("given", dist.get_process_group_ranks(handle), handle, handle)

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
        self,
        sends: Sequence[Transfer],
        receives: Sequence[Transfer],
        name: str = "a send or receive",
        then: Callable[[], Any] | None = None,
    ) -> Pending:
        """Start all the transfers as one batch, so that opposite ones cannot block each other under NCCL."""
        operations = [dist.P2POp(dist.irecv, t, peer, self.handle) for t, peer in receives if t.numel()]
        operations += [dist.P2POp(dist.isend, t, peer, self.handle) for t, peer in sends if t.numel()]
        with self.waiting_for(name):
            return Pending(self, name, dist.batch_isend_irecv(operations) if operations else (), then)

    def all_reduce(self, tensor: torch.Tensor, op: Any = SUM) -> Pending:
        if self.size == 1:
            return Pending(self, "")
        if self.prefers_exchanges and self.size == 2 and op == SUM and tensor.nbytes <= 2**23:
            other, peer = torch.empty_like(tensor), self.ranks[1 - self.index]
            return self.exchange([(tensor, peer)], [(other, peer)], "an all-reduce", lambda: tensor.add_(other))
        return Pending(self, "an all-reduce", [dist.all_reduce(tensor, op, self.handle, async_op=True)])

    def own_part(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.size, -1)[self.index]

    def reduce_scatter(self, flat: torch.Tensor) -> Pending:
        """Sum `flat` over the ranks into each one's `own_part`. The other parts are left undefined."""
        own, name = self.own_part(flat), "a reduce-scatter"
        if self.size == 1:
            return Pending(self, name)
        if not self.prefers_exchanges:
            collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Pending(self, name, [collective(own, flat, group=self.handle, async_op=True)])
        sends = self._other_parts(flat)
        receives = [(self.empty_like(own), peer) for _, peer in sends]
        return self.exchange(sends, receives, name, lambda: [own.add_(part) for part, _ in receives])

    def all_gather(self, flat: torch.Tensor) -> Pending:
        """Fill `flat` from each rank's `own_part`."""
        own, name = self.own_part(flat), "an all-gather"
        if self.size == 1:
            return Pending(self, name)
        if not self.prefers_exchanges:
            collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Pending(self, name, [collective(flat, own, group=self.handle, async_op=True)])
        receives = self._other_parts(flat)
        return self.exchange([(own, peer) for _, peer in receives], receives, name)

    def _other_parts(self, flat: torch.Tensor) -> list[Transfer]:
        parts = flat.view(self.size, -1)
        return [(parts[index], peer) for index, peer in enumerate(self.ranks) if index != self.index]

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
        if self.size == 2:
            other, peer = torch.empty_like(mine), self.ranks[1 - self.index]
            self.on_host().exchange([(mine, peer)], [(other, peer)], f"agreement on {about}").wait()
            return torch.maximum(mine, other).tolist()
        with self.waiting_for(f"agreement on {about}"):
            dist.all_reduce(mine, MAX, self.host)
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
