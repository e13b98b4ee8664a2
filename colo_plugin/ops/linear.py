"""The linear layer of every layout. Its weight gradient goes straight into a buffer, now or later."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from colo_plugin.ops.mappings import sequence_shard_of
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.structure import is_transposed
from colo_plugin.tensor.layout import TensorLayout


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


def add_product(buffer: torch.Tensor, is_garbage: bool, left: torch.Tensor, right: torch.Tensor) -> None:
    beta = 0 if is_garbage else 1
    if left.dtype == buffer.dtype:
        buffer.addmm_(left, right, beta=beta)
    elif buffer.is_cuda and buffer.dtype == torch.float32 and left.itemsize == 2:  # CPUs have no such kernel
        torch.addmm(buffer, left, right, out_dtype=torch.float32, beta=beta, out=buffer)
    elif is_garbage:
        buffer.copy_(left @ right)
    else:
        buffer.add_(left @ right)


class LocalLinear:
    """Multiplies by this rank's part of a layer's weight. It communicates nothing."""

    def __init__(self, module: nn.Module) -> None:
        params = params_of(module)
        self.param = params["weight"]
        self.bias = params.get("bias")
        self.is_transposed = is_transposed(module)
        self.adds_bias = True  # where the ranks' results are summed, only the first adds it
        self.can_overlap = False  # a reduction of the input's gradient follows

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """As (out, in). It is fetched and cast again in backward, so no graph pins a copy."""
        matrix = self.param.local_as(dtype)
        return matrix.T if self.is_transposed else matrix

    def read_bias(self) -> torch.Tensor | None:
        if self.bias is None or self.bias.storage is None:
            return None
        bias = self.bias.read_local()
        return bias if self.adds_bias else bias * 0

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if self.param.storage is None:
            filler = self.param.context.note_absent(self.param.spec.name)
            width = self.param.spec.shape[1 if self.is_transposed else 0]
            return input.new_full((*input.shape[:-1], width), filler)
        # Sequence parallelism offers this rank's tokens to save, from which backward gathers the input again.
        shard, layout = sequence_shard_of(input) or (None, None)
        return _Linear.apply(input.to(compute_dtype(input)), self.param.anchor, self.read_bias(), self, shard, layout)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        anchor: torch.Tensor | None,
        bias: torch.Tensor | None,
        layer: LocalLinear,
        shard: torch.Tensor | None,
        layout: TensorLayout | None,
    ) -> torch.Tensor:
        ctx.layer = layer
        ctx.params = [layer.param]
        ctx.layout = layout
        ctx.shape = x.shape
        if anchor is not None:
            ctx.save_for_backward(x if shard is None else shard)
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
        param: ManagedParam = layer.param
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        is_wanted, rows = param.context.wants_weight_gradients(), grad.reshape(-1, grad.shape[-1])
        if needs_weight and is_wanted:
            (saved,), layout = ctx.saved_tensors, ctx.layout

            @torch.no_grad()
            def add_weight_gradient() -> None:
                x = param.context.redistribute(saved, layout, layout.replicated()) if layout else saved
                x = x.to(rows.dtype).reshape(-1, saved.shape[-1])
                with param.gradient() as (buffer, is_garbage):
                    add_product(buffer, is_garbage, *((x.T, rows) if layer.is_transposed else (rows.T, x)))

        grad_input = (rows @ layer.matrix(rows.dtype)).view(ctx.shape) if needs_input else None
        if needs_weight and is_wanted:
            param.context.run_soon(add_weight_gradient, layer.can_overlap and needs_input)
        return grad_input, None, rows.sum(0) if needs_bias else None, None, None, None
