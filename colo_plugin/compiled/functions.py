"""The operators' derivatives. Dynamo puts these functions in its graph as they are, and AOTAutograd runs them once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from colo_plugin.compiled import operators

_SERIALS = itertools.count()
_COLUMNS = "colo_columns"  # an attribute of a tensor that has entered the tp region


@dataclass
class _Columns:
    """The linear layers that read one input. They leave their backward pass to that input's, which reduces."""

    grads: list[Tensor] = field(default_factory=list)
    handles: list[Tensor] = field(default_factory=list)
    dtype: torch.dtype | None = None  # that they compute in
    is_learning: bool = False


@torch.compiler.allow_in_graph
def linear(
    x: Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    anchor: Tensor | None,
    handle: Tensor,
    reduce: Tensor | None = None,
    gather: Tensor | None = None,
) -> Tensor:
    """`anchor` is `None` for a frozen layer. `reduce` sums the product over tp, and `gather` is its derivative."""
    columns = getattr(x, _COLUMNS, None)
    if columns and columns.dtype not in (None, dtype):
        columns = None
    elif columns:
        columns.dtype = dtype
    return _Linear.apply(x, dtype, shape, anchor, handle, reduce, gather, columns)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dtype: torch.dtype,
        shape: Sequence[int],
        anchor: Tensor | None,
        handle: Tensor,
        reduce: Tensor | None,
        gather: Tensor | None,
        columns: _Columns | None,
    ) -> Tensor:
        x = x.to(dtype).contiguous()
        ctx.save_for_backward(None if anchor is None or columns else x, handle, gather)
        ctx.shape = x.shape
        ctx.columns = columns
        return operators.linear(x, shape, handle, reduce)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, handle, gather = ctx.saved_tensors
        needs_input, _, _, is_learning, *_ = ctx.needs_input_grad
        grad = grad.contiguous()
        if gather is not None:
            grad = operators.move(grad, (*ctx.shape[:-1], grad.shape[-1]), gather)
        # AOTAutograd detaches an input that gets no gradient, and the operators ask whether the anchor's is wanted.
        for_anchor = grad.new_zeros(()) if is_learning else None
        if columns := ctx.columns:
            columns.grads.append(grad)
            columns.handles.append(handle)
            columns.is_learning |= is_learning
            return None, None, None, for_anchor, *[None] * 4
        result = operators.linear_backward(grad, ctx.shape if needs_input else (), x, handle, next(_SERIALS))
        # A compiler drops an operator whose result nothing uses, so the anchor takes it if the input does not.
        return (result, None, None, for_anchor, *[None] * 4) if needs_input else (None, None, None, result, *[None] * 4)


@torch.compiler.allow_in_graph
def enter(x: Tensor, shape: Sequence[int], gather: Tensor | None, reduce: Tensor, reduce_copy: Tensor) -> Tensor:
    """Into the tp region: as it is, or with every rank's tokens. Going back, the ranks' gradients are summed."""
    columns = _Columns()
    entered = _Enter.apply(x, shape, gather, reduce, reduce_copy, columns)
    if x.requires_grad and x.dim() > 1:
        setattr(entered, _COLUMNS, columns)
    return entered


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shape: Sequence[int],
        gather: Tensor | None,
        reduce: Tensor,
        reduce_copy: Tensor,
        columns: _Columns,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, gather, reduce, reduce_copy)
        ctx.columns = columns
        return x.view_as(x) if gather is None else operators.move(x.contiguous(), shape, gather)

    @staticmethod
    def backward(ctx: Any, rest: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gather, reduce, reduce_copy = ctx.saved_tensors
        columns: _Columns = ctx.columns
        grads, columns.grads = columns.grads, []
        handles, columns.handles = columns.handles, []
        if not grads:
            return None if rest is None else operators.move(rest.contiguous(), x.shape, reduce_copy), *[None] * 5
        cast = x.to(grads[0].dtype).contiguous() if columns.is_learning else None
        total = operators.columns_backward(grads, x.shape, rest, cast, handles, reduce, gather, next(_SERIALS))
        return total, *[None] * 5


@torch.compiler.allow_in_graph
def move(x: Tensor, shape: Sequence[int], forward: Tensor, backward: Tensor | None) -> Tensor:
    """Any other collective. With no `backward`, the gradient passes as it is."""
    return _Move.apply(x, shape, forward, backward)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], forward: Tensor, backward: Tensor | None) -> Tensor:
        ctx.save_for_backward(backward)
        ctx.shape = x.shape
        return operators.move(x.contiguous(), shape, forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backward,) = ctx.saved_tensors
        return grad if backward is None else operators.move(grad.contiguous(), ctx.shape, backward), None, None, None
