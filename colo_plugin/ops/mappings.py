"""The tensor-parallel collectives as autograd functions, under Megatron's names.

"Inside" the tp region, each rank's gradients are only its part of a sum. Outside, all ranks have the same.
Each function says whether its input is inside, which lets a graph be checked without running it.
"""

from __future__ import annotations

from typing import Any

import torch

from colo_plugin.comm.group import world_rank
from colo_plugin.params.pass_state import PassContext
from colo_plugin.tensor.layout import ProcessMesh, Shard, TensorLayout
from colo_plugin.tensor.transfer import drop_borrowed, take


def last_dim_layout(x: torch.Tensor, length: int, split: Shard, context: PassContext) -> TensorLayout:
    return TensorLayout((*x.shape[:-1], length), ProcessMesh(context.tp.ranks, ["tp"]), (Shard(-1, split.spans),))


class CopyToTPRegion(torch.autograd.Function):
    """Identity in forward, all-reduce in backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, context: PassContext) -> torch.Tensor:
        ctx.context = context
        ctx.input_is_inside = False
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        pending = ctx.context.tp.all_reduce(total)
        ctx.context.run_overlapped()
        pending.wait()
        return total, None


class ReduceFromTPRegion(torch.autograd.Function):
    """All-reduce in forward, in place; identity in backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, context: PassContext) -> torch.Tensor:
        ctx.input_is_inside = True
        if x.is_contiguous() and x._base is None:
            ctx.mark_dirty(x)
        else:
            x = x.clone(memory_format=torch.contiguous_format)
        if not context.state.is_dry:
            context.tp.all_reduce(x).wait()
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class GatherFromTPRegion(torch.autograd.Function):
    """All-gather in forward, split in backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layout: TensorLayout, context: PassContext) -> torch.Tensor:
        if x.shape != (expected := layout.local_shape(world_rank())):
            raise RuntimeError(
                f"A split layer gave shape {tuple(x.shape)} where this rank's shard has {expected}. If its forward "
                "was replaced after the model was sharded, replace it before."
            )
        ctx.layout = layout
        ctx.input_is_inside = True
        return context.redistribute(x, layout, layout.replicated())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return drop_borrowed(take(grad, ctx.layout), ctx.layout), None, None


class ScatterToTPRegion(torch.autograd.Function):
    """Split in forward, all-gather in backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layout: TensorLayout, context: PassContext) -> torch.Tensor:
        ctx.layout = layout
        ctx.context = context
        ctx.input_is_inside = False
        return take(x, layout)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.context.redistribute(grad, ctx.layout, ctx.layout.replicated()), None, None
