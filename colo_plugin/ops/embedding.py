"""Embedding lookups over this rank's rows, with the gradient added by row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.collectives import Sum
from colo_plugin.ops.weight import Weight
from colo_plugin.tensor.deferred import Deferred


class Table(Deferred):
    """An embedding's weight as its module sees it. Catching the lookup here leaves the module's scaling in place."""

    weight: Weight

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.embedding and not (kwargs["max_norm"] or kwargs["scale_grad_by_freq"]):
                return look_up(args[0], args[1].weight, kwargs["padding_idx"])
            return func(*args, **kwargs)


def read_table(weight: Weight) -> torch.Tensor:
    table: Any = weight.read(Table)
    table.weight = weight
    return table


def local_ids(ids: torch.Tensor, weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id's row in this rank's part of the vocabulary, and whether it is there at all."""
    size = weight.shape[0]
    # An id beyond every rank's part would otherwise read as zeros.
    torch._assert_async(((ids >= 0) & (ids < size)).all(), f"A token id is outside the vocabulary of {size}.")
    ((start, stop),) = weight.layout.block(world_rank())[0]
    is_here = (ids >= start) & (ids < stop)
    return (ids - start) * is_here, is_here


def look_up(ids: torch.Tensor, weight: Weight, padding_idx: int | None) -> torch.Tensor:
    if weight.home is None:
        weight.scope.on_absent(weight.name)
        return torch.full((*ids.shape, weight.shape[1]), weight.scope.filler, dtype=weight.dtype, device=ids.device)
    found = _LookUp.apply(weight.anchor, ids, weight, padding_idx)
    return Sum.apply(found, weight.scope) if weight.split else found


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, ids: torch.Tensor, weight: Weight, padding_idx: int | None) -> torch.Tensor:
        rows, is_here = local_ids(ids, weight)
        ctx.weights, ctx.rows = [weight], rows
        ctx.learns = is_here if padding_idx is None else is_here & (ids != padding_idx % weight.shape[0])
        return functional.embedding(rows, weight.local()).masked_fill(~is_here.unsqueeze(-1), 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        (weight,), rows, learns = ctx.weights, ctx.rows, ctx.learns

        @torch.no_grad()
        def add_rows() -> None:
            with weight.gradient() as (buffer, is_garbage):
                values = grad.masked_fill(~learns.unsqueeze(-1), 0).reshape(rows.numel(), -1).to(buffer.dtype)
                (buffer.zero_() if is_garbage else buffer).index_add_(0, rows.flatten(), values)

        if weight.scope.wants_weight_gradients():
            weight.scope.run_soon(add_rows)
        return None, None, None, None
