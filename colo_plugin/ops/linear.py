"""The linear layer of every layout. Its weight gradient goes straight into a buffer, now or later."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.entry import Entry, entry_of
from colo_plugin.ops.tokens.shard import TokenShard, on_own_tokens
from colo_plugin.params.module_view import params_of
from colo_plugin.params.structure import is_transposed


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


@cache
def _multiplies_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """cuBLAS does for float16, and for bfloat16 from compute capability 8.0. CPUs have no such kernel."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return dtype == torch.float16 or (dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8)


def add_product(buffer: torch.Tensor, is_garbage: bool, left: torch.Tensor, right: torch.Tensor) -> None:
    beta = 0 if is_garbage else 1
    if left.dtype == buffer.dtype:
        buffer.addmm_(left, right, beta=beta)
    elif buffer.dtype == torch.float32 and _multiplies_into_float32(buffer.device, left.dtype):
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
        self.width = self.param.local_shape[1 if self.is_transposed else 0]  # of this rank's output
        self.adds_bias = True  # where the ranks' results are summed, only the first adds it
        self.can_overlap = False  # a reduction of the input's gradient follows

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """As (out, in). It is fetched and cast again in backward, so no graph pins a copy."""
        matrix = self.param.local_as(dtype)
        return matrix.T if self.is_transposed else matrix

    def product_dtype(self, input: torch.Tensor) -> torch.dtype:
        return compute_dtype(input)

    def read_bias(self) -> torch.Tensor | None:
        if self.bias is None or self.bias.storage is None:
            return None
        bias = self.bias.read_local()
        return bias if self.adds_bias else bias * 0

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, TokenShard):
            return on_own_tokens(self, input)
        if self.param.storage is None:
            filler = self.param.context.note_absent(self.param.spec.name)
            width = self.param.spec.shape[1 if self.is_transposed else 0]
            return input.new_full((*input.shape[:-1], width), filler)
        x = self.param.context.cast_input(input, self.product_dtype(input))
        bias = self.read_bias()
        if not (torch.is_grad_enabled() or self.param.context.state.has_graph):  # generation waits for the host
            return nn.functional.linear(x, self.matrix(x.dtype), None if bias is None else bias.to(x.dtype))
        # Autograd saves a function's tensors when it returns, and recomputation stops at the last one saved.
        # So the product comes afterwards, and a layer's last one is not repeated.
        output = _Linear.apply(x, self.param.anchor, bias, self, entry_of(input))
        self.multiply(x.detach(), None if bias is None else bias.detach(), output.detach())
        return output

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor) -> None:
        rows = as_rows(x)
        if bias is None:
            torch.mm(rows, self.matrix(x.dtype).T, out=as_rows(output))
        else:
            torch.addmm(bias.to(x.dtype), rows, self.matrix(x.dtype).T, out=as_rows(output))

    def input_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        return grad @ self.matrix(grad.dtype)

    def add_weight_gradient(self, x: torch.Tensor, grad: torch.Tensor) -> None:
        if torch.is_grad_enabled():  # it was postponed until after backward
            x, grad = x.detach(), grad.detach()
        x, grad = as_rows(x), as_rows(grad)
        left, right = (x.T, grad) if self.is_transposed else (grad.T, x)
        with self.param.gradient() as (buffer, is_garbage):
            add_product(buffer, is_garbage, left, right)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    """Puts a linear layer in the graph. The caller fills the output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        anchor: torch.Tensor | None,
        bias: torch.Tensor | None,
        layer: LocalLinear,
        entry: Entry | None,
    ) -> torch.Tensor:
        ctx.layer = layer
        ctx.params = [layer.param]
        ctx.input_gradient, shard, ctx.regather = entry or (None, None, None)
        if anchor is not None:
            ctx.save_for_backward(x if shard is None else shard)
            if ctx.regather:
                ctx.regather.num_readers += 1
        return x.new_empty(*x.shape[:-1], layer.width)  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer: LocalLinear = ctx.layer
        context = layer.param.context
        needs_input, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        needs_weight &= context.wants_weight_gradients()
        grad = grad.contiguous()
        if needs_weight:
            (saved,) = ctx.saved_tensors
            regather = ctx.regather
            if regather and context.state.postponed is None:
                regather.prefetch(saved)  # it travels while the input's gradient is computed

            def add_weight_gradient() -> None:
                layer.add_weight_gradient(regather.read(saved).to(grad.dtype) if regather else saved, grad)

        grad_input = None
        if needs_input and ctx.input_gradient:
            ctx.input_gradient.add_product(grad, layer.matrix(grad.dtype))
        elif needs_input:
            grad_input = layer.input_gradient(grad)
        if needs_weight:
            context.run_soon(add_weight_gradient, layer.can_overlap and needs_input)
        return grad_input, None, as_rows(grad).sum(0) if needs_bias else None, None, None
