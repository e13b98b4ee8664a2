"""Tensors between neighbouring stages. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from colo_plugin.comm.group import Group, Pending
from colo_plugin.pipeline.header import Header, tensors_of

Payload = Any  # a tensor, or a list of them; with a header, any nest of tensors and plain values
Shapes = Sequence[int] | Sequence[Sequence[int]] | Header
Addressed = Sequence[tuple[Sequence[torch.Tensor], int]]  # tensors, and the stage that they go to or come from
_OPERATION = "a pipeline send or receive"
_NEXT, _PREVIOUS = 1, -1


@dataclass
class _Batch:
    pending: Pending
    sends: list[tuple[Sequence[torch.Tensor], int]] = field(default_factory=list)
    receives: list[tuple[Sequence[torch.Tensor], int]] = field(default_factory=list)


def _device_of(group: Group, prefers_host: bool) -> torch.device:
    backend = dist.get_backend(group.channel.device) if group.size > 1 else ""
    is_gpu = "nccl" in backend and not (prefers_host and "gloo" in backend)
    return torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")


class P2P:
    """The group's ranks, in order, are the stages. At either end a send does nothing and a receive gives `None`.

    In a `ring` there are no ends: the last stage is followed by the first.
    """

    def __init__(self, group: Any = None, *, ring: bool = False, device: torch.device | None = None) -> None:
        self.group = Group.of(group)
        self.device = device or _device_of(self.group, prefers_host=False)
        self._is_ring = ring
        self._host = self.group.on_host()  # reading a header there does not stall a GPU
        self._header_device = _device_of(self._host, prefers_host=True)
        self._batch: _Batch | None = None

    def send_forward(self, x: Payload, with_header: bool = False) -> None:
        with self._unless_batched():
            self._post(_NEXT, x, with_header, reads_header=False)

    def send_backward(self, grad: Payload, with_header: bool = False) -> None:
        with self._unless_batched():
            self._post(_PREVIOUS, grad, with_header, reads_header=False)

    def recv_forward(self, shape: Shapes | None = None, dtype: torch.dtype = torch.float32) -> Payload | None:
        with self._unless_batched():
            return self._swap(_PREVIOUS, None, False, shape, dtype)

    def recv_backward(self, shape: Shapes | None = None, dtype: torch.dtype = torch.float32) -> Payload | None:
        with self._unless_batched():
            return self._swap(_NEXT, None, False, shape, dtype)

    def send_forward_recv_backward(
        self,
        x: Payload,
        grad_shape: Shapes | None = None,
        dtype: torch.dtype = torch.float32,
        with_header: bool = False,
    ) -> Payload | None:
        with self._unless_batched():
            return self._swap(_NEXT, x, with_header, grad_shape, dtype)

    def send_backward_recv_forward(
        self,
        grad: Payload,
        input_shape: Shapes | None = None,
        dtype: torch.dtype = torch.float32,
        with_header: bool = False,
    ) -> Payload | None:
        with self._unless_batched():
            return self._swap(_PREVIOUS, grad, with_header, input_shape, dtype)

    @contextmanager
    def batch(self) -> Iterator[Pending]:
        """The calls inside start as one group, at the end. What they return is valid after the result's `wait()`."""
        batch = self._batch = _Batch(Pending(self.group, _OPERATION))
        try:
            yield batch.pending
        finally:
            self._batch = None
        batch.pending.join(self.start(batch.sends, batch.receives))

    def start(self, sends: Addressed, receives: Addressed) -> Pending:
        """Start any transfers as one group, and do not wait."""
        return _exchange(self.group, sends, receives)

    @contextmanager
    def _unless_batched(self) -> Iterator[None]:
        with nullcontext() if self._batch else self.batch() as pending:
            yield
        if pending:
            pending.wait()

    def _peer(self, direction: int) -> int | None:
        peer = self.group.index + direction
        if self._is_ring:
            return peer % self.group.size
        return peer if 0 <= peer < self.group.size else None

    def _swap(
        self, direction: int, payload: Payload, with_header: bool, shape: Shapes | None, dtype: torch.dtype
    ) -> Payload | None:
        peer = self._peer(direction)
        if peer is None:
            return None
        expected = self._post(direction, payload, with_header, reads_header=shape is None) or shape
        assert self._batch is not None and expected is not None
        incoming = self._allocate(expected, dtype)
        self._batch.receives.append((tensors_of(incoming), peer))
        return incoming

    def _post(self, direction: int, payload: Payload, with_header: bool, reads_header: bool) -> Header | None:
        """Queue the payload's tensors. Headers cross at once, both in one group, so that neither blocks the other."""
        peer, batch, device = self._peer(direction), self._batch, self._header_device
        assert batch is not None
        if peer is None:
            return None
        payload = list(payload) if isinstance(payload, tuple) else payload
        batch.sends.append((tensors_of(payload), peer))
        if not with_header and not reads_header:
            return None
        text = Header.of(payload).text.encode() if with_header else b""
        mine = torch.tensor(list(text), dtype=torch.uint8, device=device)
        my_length = torch.tensor([len(text)] if with_header else [], dtype=torch.int64, device=device)
        their_length = my_length.new_zeros(int(reads_header))
        lengths = _exchange(self._host, [([my_length], peer)], [([their_length], peer)])
        if not reads_header:
            batch.pending.join(lengths)
            batch.pending.join(_exchange(self._host, [([mine], peer)], []))
            return None
        lengths.wait()
        theirs = mine.new_empty(int(their_length))
        _exchange(self._host, [([mine], peer)], [([theirs], peer)]).wait()
        return Header(bytes(theirs.tolist()).decode())

    def _allocate(self, shape: Any, dtype: torch.dtype) -> Payload:
        if isinstance(shape, Header):
            return shape.allocate(self.device)
        if all(isinstance(size, int) for size in shape):
            return torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return [torch.empty(tuple(each), dtype=dtype, device=self.device) for each in shape]


def _exchange(group: Group, sends: Addressed, receives: Addressed) -> Pending:
    return group.exchange(
        [(tensor.detach().contiguous(), group.ranks[stage]) for tensors, stage in sends for tensor in tensors],
        [(tensor, group.ranks[stage]) for tensors, stage in receives for tensor in tensors],
        _OPERATION,
    )
