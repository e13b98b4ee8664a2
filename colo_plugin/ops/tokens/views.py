"""The rules for operations that move, pick or repeat a `TokenShard`'s elements."""

from __future__ import annotations

from typing import Any

import torch

from colo_plugin.ops.tokens.call import Call
from colo_plugin.ops.tokens.selection import select


def reshape(call: Call) -> Any:
    shard = call.shard
    if call.name.endswith("_as"):
        return call.args[0].reshape(call.args[1].shape)
    if not call.acts_on_shard or (like := call.on_shape(shard.shape)).dtype != shard.dtype:
        return NotImplemented
    if (tokens := call.tokens.reshaped(shard.shape, like.shape)) is None:
        return NotImplemented
    merges_rows = shard.has_gaps and tokens.outer != call.tokens.outer
    local = shard.local.clone(memory_format=torch.contiguous_format) if merges_rows else shard.local
    return shard.like(local.reshape(tokens.local_shape(like.shape, shard.group.ranks.index)), tokens)


def contiguous(call: Call) -> Any:
    shard = call.shard
    if shard.has_gaps:
        return shard.like(shard.local.clone(memory_format=call.kwargs.get("memory_format", torch.contiguous_format)))
    return call.wrap(call.on_local(), call.tokens)


def permute(call: Call) -> Any:
    if not call.acts_on_shard:
        return NotImplemented
    marked = call.on_shape([1 + (dim == call.tokens.dim) for dim in range(call.shard.dim())])
    return call.shard.like(call.on_local(), call.tokens.at(marked.shape.index(2)))


def expand(call: Call) -> Any:
    shard = call.shard
    if call.name == "expand_as":
        return call.args[0].expand(call.args[1].shape)
    shape = call.on_shape(shard.shape).shape
    tokens = call.tokens.at(call.tokens.dim + len(shape) - shard.dim())
    return shard.like(shard.local.expand(tokens.local_shape(shape, shard.group.ranks.index)), tokens)


def repeat(call: Call) -> Any:
    result = call.on_local()
    dim = call.tokens.dim + result.dim() - call.shard.dim()
    times = result.shape[dim] // call.shard.local.shape[call.tokens.dim]
    return call.shard.like(result, call.tokens._replace(dim=dim, outer=call.tokens.outer * times))


def pad(call: Call) -> Any:
    widths = call.argument(1, "pad")
    start = 2 * (call.shard.dim() - 1 - call.tokens.dim)
    if not call.acts_on_shard or any(widths[start : start + 2]):
        return NotImplemented
    return call.shard.like(call.on_local())


def _spelled_out(index: Any, num_dims: int) -> list[Any] | None:
    """One entry for each dim, and `None` for each new one. It takes no index that holds a tensor or a list."""
    parts = list(index) if type(index) is tuple else [index]
    for part in parts:
        bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
        if not all(bound is None or bound is Ellipsis or type(bound) is int for bound in bounds):
            return None
    position = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    num_given = sum(part is not None and part is not Ellipsis for part in parts)
    parts[position : position + 1] = [slice(None)] * (num_dims - num_given)
    return parts


def getitem(call: Call) -> Any:
    base, index = call.args
    shard = call.shard
    if index is shard and not call.is_shard(base):  # a lookup in a table
        return (
            shard.like(call.shared(base)[shard.local]) if shard.dtype in (torch.int64, torch.int32) else NotImplemented
        )
    if base is shard and isinstance(index, torch.Tensor) and index.dtype == torch.bool:
        return select(shard, index.whole(call.name) if call.is_shard(index) else index)  # type: ignore[attr-defined]
    return _slice(call)


def _slice(call: Call) -> Any:
    base, index = call.args[:2]
    shard = call.shard
    if base is not shard or (parts := _spelled_out(index, shard.dim())) is None:
        return NotImplemented
    position = [place for place, part in enumerate(parts) if part is not None][call.tokens.dim]
    if not isinstance(parts[position], slice) or (found := call.tokens.sliced(parts[position])) is None:
        return NotImplemented
    tokens, own = found
    parts[position] = own[shard.group.ranks.index]
    dim = sum(not isinstance(part, int) for part in parts[:position])
    view = shard.like(local := shard.local[tuple(parts)], tokens.at(dim))
    has_rows = any(
        size > 1 and stride > local.stride(dim) for size, stride in zip(local.shape, local.stride(), strict=True)
    )
    view.has_gaps = has_rows and (shard.has_gaps or tokens.sizes != call.tokens.sizes)
    return view


def setitem(call: Call) -> Any:
    base, _, value = call.args
    if (view := _slice(call)) is NotImplemented:
        return NotImplemented
    if isinstance(value, torch.Tensor):
        value = call._replace(shard=view).aligned(value, view.tokens.dim - view.dim())
    view.local[...] = value
    base.follow_edit()
    return None


def join(call: Call) -> Any:
    """`cat` and `stack`. A cache starts from an empty tensor of one dim, which `cat` skips."""
    shard, tokens = call.shard, call.tokens
    is_stack = call.name == "stack"
    dim = call.argument(1, "dim", call.kwargs.get("axis", 0)) % (shard.dim() + is_stack)
    if dim == tokens.dim and not is_stack and sum(bool(x.numel()) for x in call.argument(0, "tensors")) > 1:
        return NotImplemented
    parts = [call.aligned(x, tokens.dim - shard.dim()) for x in call.argument(0, "tensors")]
    return shard.like(call.func(parts, dim), tokens.at(tokens.dim + (is_stack and dim <= tokens.dim)))
