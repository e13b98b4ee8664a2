"""The tensor-parallel collectives as autograd functions.

"Inside" a split region, each rank's gradients are only its part of a sum. Outside, all ranks have the same.
Each function says whether its input is inside, which lets a graph be checked without running it.
"""

from __future__ import annotations

from typing import Any

import torch

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.scope import Scope
from colo_plugin.tensor.layout import Layout, ProcessMesh, Shard
from colo_plugin.tensor.transfer import borrowed_boxes, take, transfer


def move(local: torch.Tensor, source: Layout, target: Layout, scope: Scope) -> torch.Tensor:
    if scope.is_dry:
        return local.new_zeros(target.local_shape(world_rank()))
    return transfer(local, source, target, scope.tp)


def take_owned(grad: torch.Tensor, layout: Layout) -> torch.Tensor:
    """This rank's part of a whole gradient, with a span that several ranks hold counted by its owner alone."""
    local = take(grad, layout)
    for box in borrowed_boxes(layout, world_rank()):
        local[box] = 0
    return local


def last_dim_layout(x: torch.Tensor, length: int, split: Shard, scope: Scope) -> Layout:
    return Layout((*x.shape[:-1], length), ProcessMesh(scope.tp.ranks, ["tp"]), (Shard(-1, split.spans),))


class Enter(torch.autograd.Function):
    """Into a region: nothing going forward, and a sum of the gradient going back."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scope: Scope) -> torch.Tensor:
        ctx.scope, ctx.input_is_inside = scope, False
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        pending = ctx.scope.tp.all_reduce(total)
        ctx.scope.run_overlapped()
        pending.wait()
        return total, None


class Sum(torch.autograd.Function):
    """Out of a region: the sum of the ranks' results, in place."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scope: Scope) -> torch.Tensor:
        ctx.input_is_inside = True
        if x.is_contiguous() and x._base is None:
            ctx.mark_dirty(x)
        else:
            x = x.clone(memory_format=torch.contiguous_format)
        if not scope.is_dry:
            scope.tp.all_reduce(x).wait()
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class Gather(torch.autograd.Function):
    """Out of a region: the ranks' parts side by side."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layout: Layout, scope: Scope) -> torch.Tensor:
        ctx.layout, ctx.input_is_inside = layout, True
        return move(x, layout, layout.replicated(), scope)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return take_owned(grad, ctx.layout), None, None


class Scatter(torch.autograd.Function):
    """Into a region: this rank's part."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layout: Layout, scope: Scope) -> torch.Tensor:
        ctx.layout, ctx.scope, ctx.input_is_inside = layout, scope, False
        return take(x, layout)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return move(grad, ctx.layout, ctx.layout.replicated(), ctx.scope), None, None
