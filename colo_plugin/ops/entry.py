"""A block's input on its way into the tp region, and what the linear layers that read it share.

They add their parts of its gradient into one buffer, in the dtype that they compute in. That buffer is then summed over
the ranks, while their weight gradients are computed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from colo_plugin.ops.sequence import Regather, start_reduce_scatter
from colo_plugin.params.pass_state import PassContext

_ATTRIBUTE = "colo_entry"


class InputGradient:
    """This rank's part of an entered tensor's gradient, so far."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype  # of the sum, if no linear layer adds to it
        self.total: torch.Tensor | None = None

    def add_product(self, grad: torch.Tensor, matrix: torch.Tensor) -> None:
        if self.total is None:
            self.total = grad @ matrix
        elif self.total.dtype == grad.dtype:
            self.total.view(-1, matrix.shape[1]).addmm_(grad.view(-1, matrix.shape[0]), matrix)
        else:
            self.total = self.total + grad @ matrix

    def take(self, rest: torch.Tensor | None) -> torch.Tensor | None:
        """A tensor that the caller may overwrite. `rest` is what autograd brings from any other reader."""
        total, self.total = self.total, None
        if rest is None:
            return total
        if total is None:
            return rest.to(self.dtype or rest.dtype, memory_format=torch.contiguous_format, copy=True)
        return total.add_(rest)


class Entry(NamedTuple):
    gradient: InputGradient
    shard: torch.Tensor | None = None  # under sequence parallelism, a linear layer saves this in place of its input
    regather: Regather | None = None


def entry_of(x: torch.Tensor) -> Entry | None:
    """`None` once the block has hooked `x` or changed it in place, since its gradient must then go through autograd."""
    entry, version = getattr(x, _ATTRIBUTE, (None, None))
    return entry if entry and version == _version_of(x) and not x._backward_hooks else None


def _version_of(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def enter(x: torch.Tensor, context: PassContext, gradient_dtype: torch.dtype | None = None) -> torch.Tensor:
    """Nothing going forward, and an all-reduce going back."""
    gradient = InputGradient(gradient_dtype)
    entered = _Enter.apply(x, gradient, context)
    setattr(entered, _ATTRIBUTE, (Entry(gradient), _version_of(entered)))
    return entered


def gather_and_enter(x: torch.Tensor, length: int, dtype: torch.dtype, context: PassContext) -> torch.Tensor:
    """An all-gather of the tokens in `dtype` going forward, and a reduce-scatter going back."""
    shard = x.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    entry = Entry(InputGradient(), shard, Regather(length, context))
    entered = _GatherAndEnter.apply(x, entry, context)
    setattr(entered, _ATTRIBUTE, (entry, _version_of(entered)))
    return entered


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gradient: InputGradient, context: PassContext) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradient = gradient
        ctx.context = context
        ctx.input_is_inside = False
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, rest: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if (total := ctx.gradient.take(rest)) is not None:
            pending = ctx.context.tp.all_reduce(total)
            ctx.context.run_overlapped()
            pending.wait()
        return total, None, None


class _GatherAndEnter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, entry: Entry, context: PassContext) -> torch.Tensor:
        assert entry.regather is not None and entry.shard is not None
        ctx.set_materialize_grads(False)
        ctx.gradient = entry.gradient
        ctx.context = context
        return entry.regather.gather(entry.shard)

    @staticmethod
    def backward(ctx: Any, rest: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if (total := ctx.gradient.take(rest)) is not None:
            finish = start_reduce_scatter(total, ctx.context)
            ctx.context.run_overlapped()
            total = finish()
        return total, None, None
