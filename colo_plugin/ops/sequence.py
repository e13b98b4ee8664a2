"""All-gathers and reduce-scatters along the tokens, dim 1, and the autograd functions made of them.

Shards differ by at most one token, the longer first. The shorter are padded only while they travel, so the model never
sees a padding token. One row whose length the ranks divide travels with no copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from colo_plugin.comm.group import Group
from colo_plugin.params.pass_state import PassContext, is_in_autograd

InFlight = Callable[[], torch.Tensor]  # waits for a collective, and gives its result

# What recomputation gathered, by the storage of its shard. Backward gets that shard, and need not gather again.
_recomputed: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()


def own_span(length: int, tp: Group) -> tuple[int, int]:
    """This rank's first token, and its number of tokens."""
    size, extra = divmod(length, tp.size)
    return tp.index * size + min(tp.index, extra), size + (tp.index < extra)


def own_tokens(whole: torch.Tensor, tp: Group) -> torch.Tensor:
    return whole.narrow(1, *own_span(whole.shape[1], tp)).clone(memory_format=torch.contiguous_format)


def _same_tokens(whole: torch.Tensor, stacked: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs of views that hold the same tokens. `stacked` has each rank's padded shard."""
    size, extra = divmod(whole.shape[1], len(stacked))
    longer, shorter = whole.tensor_split([extra * (size + 1)], dim=1)
    pairs = [(shorter.unflatten(1, (len(stacked) - extra, size)), stacked[extra:, :, :size].transpose(0, 1))]
    if extra:
        pairs.append((longer.unflatten(1, (extra, size + 1)), stacked[:extra].transpose(0, 1)))
    return pairs


def start_all_gather(shard: torch.Tensor, length: int, context: PassContext) -> InFlight:
    tp = context.tp
    num_rows, num_own, *rest = shard.shape
    if num_own != (expected := own_span(length, tp)[1]):
        raise RuntimeError(
            f"Under sequence_parallel this rank holds {expected} of {length} tokens, but a layer gave shape "
            f"{tuple(shard.shape)}. Remove the setting for a model that changes the length between its blocks."
        )
    whole = shard.new_empty(num_rows, length, *rest)
    if context.state.is_dry:
        return whole.zero_
    width = -(-length // tp.size)
    if num_own < width:
        shard = torch.cat([shard, shard.new_zeros(num_rows, 1, *rest)], dim=1)
    is_direct = num_rows == 1 and length % tp.size == 0
    stacked = whole if is_direct else shard.new_empty(tp.size, *shard.shape)
    pending = tp.all_gather(stacked.view(-1), shard.contiguous().view(-1))

    def finish() -> torch.Tensor:
        pending.wait()
        for target, source in () if is_direct else _same_tokens(whole, stacked):
            target.copy_(source)
        return whole

    return finish


def start_reduce_scatter(whole: torch.Tensor, context: PassContext) -> InFlight:
    tp = context.tp
    num_rows, length, *rest = whole.shape
    width = -(-length // tp.size)
    num_own = own_span(length, tp)[1]
    if context.state.is_dry:
        return whole.new_empty(num_rows, num_own, *rest).zero_
    shard = whole.new_empty(num_rows, width, *rest)
    if num_rows == 1 and length % tp.size == 0:
        stacked = whole.contiguous()
    else:
        stacked = whole.new_empty(tp.size, *shard.shape)
        if extra := length % tp.size:
            stacked[extra:, :, -1] = 0
        for source, target in _same_tokens(whole, stacked):
            target.copy_(source)
    pending = tp.reduce_scatter(stacked.view(-1), shard.view(-1))

    def finish() -> torch.Tensor:
        pending.wait()
        return shard if num_own == width else shard[:, :num_own].clone(memory_format=torch.contiguous_format)

    return finish


class Regather:
    """Gathers a block's input again in backward, once for all the linear layers that saved this rank's shard of it."""

    def __init__(self, length: int, context: PassContext) -> None:
        self.length = length
        self.context = context
        self.num_readers = 0  # the whole is dropped when they all have had it
        self._in_flight: InFlight | None = None
        self._whole: torch.Tensor | None = None

    def gather(self, shard: torch.Tensor) -> torch.Tensor:
        """In forward. `shard` shares its storage with nothing else."""
        whole = start_all_gather(shard, self.length, self.context)()
        if is_in_autograd():
            _recomputed[shard.untyped_storage()] = whole.detach()
        return whole

    def prefetch(self, shard: torch.Tensor) -> None:
        if self._whole is None and self._in_flight is None:
            self._whole = _recomputed.pop(shard.untyped_storage(), None)
            if self._whole is None:
                self._in_flight = start_all_gather(shard, self.length, self.context)

    def read(self, shard: torch.Tensor) -> torch.Tensor:
        self.prefetch(shard)
        whole = self._in_flight() if self._in_flight else self._whole
        assert whole is not None
        self._in_flight = None
        self.num_readers -= 1
        self._whole = whole if self.num_readers > 0 else None
        return whole


class ScatterToSequenceRegion(torch.autograd.Function):
    """This rank's tokens of a value that all the ranks have."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, context: PassContext) -> torch.Tensor:
        ctx.length = x.shape[1]
        ctx.context = context
        return own_tokens(x, context.tp)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return start_all_gather(grad, ctx.length, ctx.context)(), None


class GatherFromSequenceRegion(torch.autograd.Function):
    """All the tokens, for code that every rank runs alike."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, length: int, context: PassContext) -> torch.Tensor:
        ctx.context = context
        return start_all_gather(x, length, context)()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return own_tokens(grad, ctx.context.tp), None, None


class ReduceScatterToSequenceRegion(torch.autograd.Function):
    """This rank's tokens of the sum of the ranks' results."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, context: PassContext) -> torch.Tensor:
        ctx.length = x.shape[1]
        ctx.context = context
        return start_reduce_scatter(x, context)()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return start_all_gather(grad, ctx.length, ctx.context)(), None
