"""The linear layer of every layout. Its weight gradient goes straight into a buffer, now or later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.anatomy import is_transposed
from colo_plugin.ops.weight import Weight, weights_of


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


def add_product(buffer: torch.Tensor, is_garbage: bool, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == buffer.dtype:
        buffer.addmm_(left, right, beta=0 if is_garbage else 1)
    elif is_garbage:
        buffer.copy_(left @ right)
    else:
        buffer.add_(left @ right)


class LocalLinear:
    """Multiplies by this rank's part of a layer's weight. It communicates nothing."""

    def __init__(self, module: nn.Module) -> None:
        weights = weights_of(module)
        self.weight, self.bias, self.is_transposed = weights["weight"], weights.get("bias"), is_transposed(module)
        self.adds_bias = True  # where the ranks' results are summed, only the first adds it
        self.can_overlap = False  # a reduction of the input's gradient follows

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """As (out, in). It is fetched and cast again in backward, so no graph pins a copy."""
        matrix = self.weight.local().to(dtype)
        return matrix.T if self.is_transposed else matrix

    def read_bias(self) -> torch.Tensor | None:
        if self.bias is None:
            return None
        bias = self.bias.read_local()
        return bias if self.adds_bias else bias * 0

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.home is None:
            self.weight.scope.on_absent(self.weight.name)
            width = self.weight.shape[1 if self.is_transposed else 0]
            return input.new_full((*input.shape[:-1], width), self.weight.scope.filler)
        # Sequence parallelism offers a smaller tensor to save, with a way to get the input back from it.
        small, restore = getattr(input, "colo_compact", (None, None))
        return _Linear.apply(input.to(compute_dtype(input)), self.weight.anchor, self.read_bias(), self, small, restore)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        anchor: torch.Tensor | None,
        bias: torch.Tensor | None,
        layer: LocalLinear,
        small: torch.Tensor | None,
        restore: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> torch.Tensor:
        ctx.layer, ctx.weights, ctx.restore, ctx.shape = layer, [layer.weight], restore, x.shape
        if anchor is not None:
            ctx.save_for_backward(x if small is None else small)
        matrix, rows = layer.matrix(x.dtype), x.reshape(-1, x.shape[-1])
        output = x.new_empty(*x.shape[:-1], len(matrix))  # not a view, so that the model may change it in place
        if bias is None:
            torch.mm(rows, matrix.T, out=output.view(len(rows), len(matrix)))
        else:
            torch.addmm(bias.to(x.dtype), rows, matrix.T, out=output.view(len(rows), len(matrix)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer: LocalLinear = ctx.layer
        weight: Weight = layer.weight
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        is_wanted, rows = weight.scope.wants_weight_gradients(), grad.reshape(-1, grad.shape[-1])
        if needs_weight and is_wanted:
            (saved,), restore = ctx.saved_tensors, ctx.restore

            @torch.no_grad()
            def add_weight_gradient() -> None:
                x = (restore(saved) if restore else saved).to(rows.dtype).reshape(-1, saved.shape[-1])
                with weight.gradient() as (buffer, is_garbage):
                    add_product(buffer, is_garbage, *((x.T, rows) if layer.is_transposed else (rows.T, x)))

        grad_input = (rows @ layer.matrix(rows.dtype)).view(ctx.shape) if needs_input else None
        if needs_weight and is_wanted:
            weight.scope.run_soon(add_weight_gradient, layer.can_overlap and needs_input)
        return grad_input, None, rows.sum(0) if needs_bias else None, None, None, None
