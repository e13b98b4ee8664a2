"""Tensors between neighbouring stages. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from colo_plugin.comm.group import Group, Pending

Payload = torch.Tensor | list[torch.Tensor]
Shapes = Sequence[int] | Sequence[Sequence[int]]
Addressed = Sequence[tuple[Sequence[torch.Tensor], int]]  # tensors, and the stage that they go to or come from
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


class P2P:
    """The group's ranks, in order, are the stages. At either end a send does nothing and a receive gives `None`."""

    def __init__(self, group: Any = None) -> None:
        self.group = Group.of(group)
        on_gpu = self.group.size > 1 and "nccl" in dist.get_backend(self.group.handle)
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def send_forward(self, x: Payload, with_header: bool = False) -> None:
        self._talk(1, x, with_header)

    def send_backward(self, grad: Payload, with_header: bool = False) -> None:
        self._talk(-1, grad, with_header)

    def recv_forward(self, shape: Shapes | None = None, dtype: torch.dtype = torch.float32) -> Payload | None:
        return self._talk(-1, None, False, (shape, dtype))

    def recv_backward(self, shape: Shapes | None = None, dtype: torch.dtype = torch.float32) -> Payload | None:
        return self._talk(1, None, False, (shape, dtype))

    def send_forward_recv_backward(
        self,
        x: Payload,
        grad_shape: Shapes | None = None,
        dtype: torch.dtype = torch.float32,
        with_header: bool = False,
    ) -> Payload | None:
        return self._talk(1, x, with_header, (grad_shape, dtype))

    def send_backward_recv_forward(
        self,
        grad: Payload,
        input_shape: Shapes | None = None,
        dtype: torch.dtype = torch.float32,
        with_header: bool = False,
    ) -> Payload | None:
        return self._talk(-1, grad, with_header, (input_shape, dtype))

    def start(self, sends: Addressed, receives: Addressed) -> Pending:
        """Start any transfers as one group, and do not wait."""
        ranks = self.group.ranks
        return self.group.exchange(
            [(tensor.detach().contiguous(), ranks[stage]) for tensors, stage in sends for tensor in tensors],
            [(tensor, ranks[stage]) for tensors, stage in receives for tensor in tensors],
            "a pipeline send or receive",
        )

    def _talk(
        self, step: int, payload: Payload | None, with_header: bool, wanted: tuple[Any, torch.dtype] | None = None
    ) -> Payload | None:
        peer = self.group.index + step
        if not 0 <= peer < self.group.size:
            return None
        outgoing = [] if payload is None else [payload] if isinstance(payload, torch.Tensor) else list(payload)
        header = [int(isinstance(payload, torch.Tensor))]
        for tensor in outgoing:
            header += [DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape]
        reads_header = wanted is not None and wanted[0] is None
        got = self._swap_integers(header if with_header else None, reads_header, peer)
        is_single, incoming = False, []
        if reads_header:
            is_single = bool(got.pop(0))
            while got:
                dtype, ndim, *got = got
                incoming.append(torch.empty(got[:ndim], dtype=DTYPES[dtype], device=self.device))
                got = got[ndim:]
        elif wanted:
            is_single = all(isinstance(size, int) for size in wanted[0])
            shapes = [wanted[0]] if is_single else wanted[0]
            incoming = [torch.empty(tuple(shape), dtype=wanted[1], device=self.device) for shape in shapes]
        self.start([(outgoing, peer)], [(incoming, peer)]).wait()
        return incoming[0] if is_single else incoming

    def _swap_integers(self, values: list[int] | None, receives: bool, peer: int) -> list[int]:
        length = torch.zeros(int(receives), dtype=torch.int64, device=self.device)
        mine = torch.tensor(values or [], dtype=torch.int64, device=self.device)
        self.start([([mine.new_tensor([len(mine)])] if values else [], peer)], [([length], peer)]).wait()
        theirs = length.new_empty(int(length.sum()))
        self.start([([mine], peer)], [([theirs], peer)]).wait()
        return theirs.tolist()
