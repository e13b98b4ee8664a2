"""Gathers and scatters between tensors that are replicated over cp and one rank's tokens.

Every cp rank ends with the same loss, and the ranks' weight gradients are averaged. So what is differentiated is the
mean of their losses, each collective's backward is its plain adjoint, and no value has to be marked as partial.
The gradient of a whole value is averaged too. That changes no weight's, and gives hooks and scripts the true one.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from colo_plugin.ops.tokens.layout import TokenLayout
from colo_plugin.params.parameter import ReadParam, managed_param_of
from colo_plugin.params.token_group import TokenGroup
from colo_plugin.tensor.deferred import Deferred


def _as_rows(x: torch.Tensor, layout: TokenLayout, num_tokens: int) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[: layout.dim]) * layout.outer, num_tokens, -1)


def all_gather(local: torch.Tensor, layout: TokenLayout, group: TokenGroup, about: str) -> torch.Tensor:
    """The result's dims lie in memory in the order of `local`'s, on which a later `view` may rely."""
    shape, sizes = layout.whole_shape(local.shape), layout.sizes
    if not local.numel():
        return local.new_empty(shape)
    order = sorted(range(local.dim()), key=lambda dim: -local.stride()[dim])
    whole = torch.empty_permuted(shape, order, dtype=local.dtype, device=local.device)
    rows = _as_rows(local, layout, sizes[group.ranks.index])
    stacked = local.new_empty(len(sizes), len(rows), max(sizes), rows.shape[2])
    stacked[group.ranks.index, :, : rows.shape[1]] = rows
    group.barrier(f"gathering a tensor of shape {shape} for {about}")
    group.ranks.all_gather(stacked.view(-1).view(torch.uint8)).wait()
    parts = whole.unflatten(layout.dim, (layout.outer, -1)).split([n * layout.inner for n in sizes], layout.dim + 1)
    for part, padded, size in zip(parts, stacked, sizes, strict=True):
        part.copy_(padded[:, :size].reshape(part.shape))
    return whole


def reduce_scatter(whole: torch.Tensor, layout: TokenLayout, group: TokenGroup) -> torch.Tensor:
    sizes, index = layout.sizes, group.ranks.index
    shape = layout.local_shape(whole.shape, index)
    if not whole.numel():
        return whole.new_empty(shape)
    rows = _as_rows(whole, layout, sum(sizes))
    stacked = whole.new_zeros(len(sizes), len(rows), max(sizes), rows.shape[2])
    for padded, part in zip(stacked, rows.split(list(sizes), 1), strict=True):
        padded[:, : part.shape[1]] = part
    total = whole.new_empty(stacked.shape[1:])
    group.barrier(f"summing a gradient of shape {tuple(whole.shape)}")
    group.ranks.reduce_scatter(stacked.view(-1), total.view(-1)).wait()
    return total[:, : sizes[index]].reshape(shape)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, layout: TokenLayout, group: TokenGroup, about: str) -> torch.Tensor:
        ctx.layout = layout
        ctx.group = group
        return all_gather(local, layout, group, about)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return reduce_scatter(grad, ctx.layout, ctx.group), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, layout: TokenLayout, group: TokenGroup) -> torch.Tensor:
        ctx.layout = layout
        ctx.group = group
        return layout.part(whole, group.ranks.index).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return all_gather(grad / ctx.group.ranks.size, ctx.layout, ctx.group, "a gradient"), None, None


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: TokenGroup) -> torch.Tensor:
        ctx.group = group
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = (grad / ctx.group.ranks.size).contiguous()
        ctx.group.barrier("averaging a gradient")
        ctx.group.ranks.all_reduce(total).wait()
        return total, None


def _needs_true_gradient(x: Any) -> bool:
    """A weight's is averaged later, once a step."""
    if not isinstance(x, torch.Tensor) or not x.requires_grad or not torch.is_grad_enabled():
        return False
    is_weight = managed_param_of(x) is not None or getattr(x.grad_fn, "_forward_cls", None) is ReadParam
    return not is_weight and not isinstance(x, Deferred)


def scatter(whole: torch.Tensor, layout: TokenLayout, group: TokenGroup) -> torch.Tensor:
    if _needs_true_gradient(whole):
        return _Scatter.apply(whole, layout, group)
    return layout.part(whole, group.ranks.index)


def shared(x: Any, group: TokenGroup) -> Any:
    """A whole value that is about to meet this rank's tokens."""
    return _AverageGradient.apply(x, group) if _needs_true_gradient(x) else x
