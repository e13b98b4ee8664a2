"""Embedding lookups over this rank's rows, with the gradient added by row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.four_bit import read_dequantized
from colo_plugin.ops.mappings import ReduceFromTPRegion
from colo_plugin.params.four_bit import FORMAT
from colo_plugin.params.module_view import Reader
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.deferred import Deferred


class Table(Deferred):
    """An embedding's weight as its module sees it. Catching the lookup here leaves the module's scaling in place."""

    param: ManagedParam

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.embedding and not (kwargs["max_norm"] or kwargs["scale_grad_by_freq"]):
                return look_up(args[0], args[1].param, kwargs["padding_idx"])
            return func(*args, **kwargs)


def _read_embedding(param: ManagedParam) -> torch.Tensor:
    if len(param.spec.shape) != 2:
        return param.read()
    table: Any = param.read_deferred(Table)
    table.param = param
    return table


def reader_of(module: nn.Module) -> Reader:
    """What a module's code gets for its parameters."""
    if FORMAT in vars(module):
        return partial(read_dequantized, module)
    return _read_embedding if isinstance(module, nn.Embedding) else ManagedParam.read


def first_row(ids: torch.Tensor, param: ManagedParam) -> int:
    """Where this rank's part of the vocabulary starts. An id beyond every part would read as zeros, so it fails."""
    size = param.spec.shape[0]
    torch._assert_async(((ids >= 0) & (ids < size)).all(), f"A token id is outside the vocabulary of {size}.")
    ((start, _),) = param.layout.block(world_rank())[0]
    return start


def look_up(ids: torch.Tensor, param: ManagedParam, padding_idx: int | None) -> torch.Tensor:
    if param.storage is None:
        filler = param.context.note_absent(param.spec.name)
        return torch.full((*ids.shape, param.spec.shape[1]), filler, dtype=param.dtype, device=ids.device)
    found = _LookUp.apply(param.anchor, ids, param, padding_idx)
    return ReduceFromTPRegion.apply(found, param.context) if param.spec.split else found


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, ids: torch.Tensor, param: ManagedParam, padding_idx: int | None) -> torch.Tensor:
        rows = ids - first_row(ids, param)
        ctx.params = [param]
        ctx.rows = rows
        ctx.skipped = None if padding_idx is None else ids == padding_idx % param.spec.shape[0]
        if not param.spec.split:
            return param.look_up(rows)
        is_elsewhere = (rows < 0) | (rows >= param.local_shape[0])
        ctx.skipped = is_elsewhere if ctx.skipped is None else ctx.skipped | is_elsewhere
        found = param.look_up(rows.masked_fill_(is_elsewhere, 0))
        return found.masked_fill_(is_elsewhere.unsqueeze(-1), 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        (param,), rows, skipped = ctx.params, ctx.rows, ctx.skipped

        @torch.no_grad()
        def add_rows() -> None:
            values = grad if skipped is None else grad.masked_fill(skipped.unsqueeze(-1), 0)
            with param.gradient() as (buffer, is_garbage):
                values = values.reshape(rows.numel(), -1).to(buffer.dtype)
                (buffer.zero_() if is_garbage else buffer).index_add_(0, rows.flatten(), values)

        if param.context.wants_weight_gradients():
            param.context.run_soon(add_rows)
        return None, None, None, None
