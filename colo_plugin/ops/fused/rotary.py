"""RoPE as one kernel each way.

Attention calls it by a global name of its Python module. That name is rebound for the length of one forward, so no
other model in the process is changed.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from colo_plugin.ops.compiled import Kernel
from colo_plugin.ops.fused import probing
from colo_plugin.ops.fused.probing import ResultDtypes
from colo_plugin.ops.linear import compute_dtype
from colo_plugin.ops.tokens.shard import TokenShard
from colo_plugin.params.slots import Forward

_HEAD = 16


class Formula(NamedTuple):
    """x * cos + turned(x) * sin, over as many leading features as the tables have angles for."""

    pairs_neighbours: bool  # otherwise feature i turns with i + half
    table: str  # "full": an angle a feature; "half": an angle a pair; "doubled": an angle a pair, then the same again


def _angles(table: torch.Tensor, pairs_neighbours: bool, kind: str) -> torch.Tensor:
    if kind == "doubled":
        table = table[..., : table.shape[-1] // 2]
    if kind != "full":
        table = torch.stack((table, table), -1 if pairs_neighbours else -2).flatten(-2)
    return table.float().unsqueeze(2)


def _turned(x: torch.Tensor, pairs_neighbours: bool) -> torch.Tensor:
    if pairs_neighbours:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def _rotate(
    cos: torch.Tensor,
    sin: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    pairs_neighbours: bool,
    table: str,
    is_backward: bool,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """`q` and `k` are (batch, tokens, heads, features)."""
    cos = _angles(cos, pairs_neighbours, table)
    sin = _angles(sin, pairs_neighbours, table)
    width = cos.shape[-1]
    results = []
    for x in (q,) if k is None else (q, k):
        part = x[..., :width].float()
        turned = -_turned(part * sin, pairs_neighbours) if is_backward else _turned(part, pairs_neighbours) * sin
        result = (part * cos + turned).to(dtype)
        if width < x.shape[-1]:
            result = torch.cat((result, x[..., width:].to(dtype)), -1)
        results.append(result.contiguous())
    return results


_KERNEL = Kernel(_rotate, (0, 1), (0, 1), (0, 1), (0, 1))


def _run(
    cos: torch.Tensor, sin: torch.Tensor, tensors: tuple[torch.Tensor, ...], heads_dim: int, *constants: Any
) -> tuple[torch.Tensor, ...]:
    q, *k = (x.transpose(heads_dim, 2) for x in tensors)
    results = _KERNEL(cos, sin, q, k[0] if k else None, *constants)
    return tuple(result.transpose(heads_dim, 2).detach() for result in results)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cos: torch.Tensor,
        sin: torch.Tensor,
        formula: Formula,
        heads_dim: int,
        dtype: torch.dtype,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.constants = (heads_dim, *formula, True, tensors[0].dtype)
        ctx.save_for_backward(cos, sin)
        return _run(cos, sin, tensors, heads_dim, *formula, False, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, None, None, None, *_run(cos, sin, grads, *ctx.constants)


class RotaryMatch(NamedTuple):
    formula: Formula
    num_tensors: int  # queries and keys together, or one at a time
    takes_partial: bool  # tables for fewer features than a head has
    heads_dims: tuple[int, ...]  # the values of `unsqueeze_dim` that were probed
    dtypes: ResultDtypes


def _fused(formula: Formula, cos: torch.Tensor, sin: torch.Tensor, heads_dim: int, *tensors: torch.Tensor) -> Any:
    return _Rotate.apply(cos, sin, formula, heads_dim, torch.float32, *tensors)


def _agrees(function: Any, formula: Formula, num_tensors: int, width: int, heads_dim: int | None) -> bool:
    cos, sin = probing.noise(2, 2, 5, width // 2 if formula.table == "half" else width)
    inputs = [probing.rows_of_all_sizes(2, 5, heads, _HEAD).transpose(heads_dim or 1, 2) for heads in (4, 3)]
    options = {"unsqueeze_dim": heads_dim} if heads_dim else {}
    want = probing.observe(lambda *tensors: function(*tensors, cos, sin, **options), inputs[:num_tensors])
    fused = partial(_fused, formula, cos, sin, heads_dim or 1)
    return bool(want) and probing.agree(probing.observe(fused, inputs[:num_tensors]), want)


def match_rotary(function: Any) -> RotaryMatch | None:
    for num_tensors, pairs_neighbours, table in itertools.product((2, 1), (False, True), ("full", "half", "doubled")):
        formula = Formula(pairs_neighbours, table)
        agrees = partial(_agrees, function, formula, num_tensors)
        if agrees(_HEAD, None):
            heads_dims = tuple(dim for dim in (1, 2) if agrees(_HEAD, dim))
            dtypes = probing.result_dtypes(partial(_first_result, function, formula, num_tensors))
            return RotaryMatch(formula, num_tensors, agrees(_HEAD // 2, None), heads_dims, dtypes)
    return None


def _first_result(function: Any, formula: Formula, num_tensors: int, ours: torch.dtype, its: torch.dtype) -> Any:
    x = probing.noise(1, 2, 3, _HEAD).to(ours)
    table = probing.noise(1, 3, _HEAD // 2 if formula.table == "half" else _HEAD).to(its)
    result = function(*[x] * num_tensors, table, table)
    return result[0] if num_tensors == 2 else result


def rotary_candidates(kind: type[nn.Module]) -> Iterator[tuple[dict[str, Any], str]]:
    """The global functions that the class's forward calls, and that take a cosine and a sine."""
    forward = inspect.unwrap(kind.forward)
    namespace = getattr(forward, "__globals__", {})
    for name in forward.__code__.co_names if namespace else ():
        value = namespace.get(name)
        function = value.forward if isinstance(value, nn.Module) else value  # the `kernels` package wraps it
        if inspect.isroutine(function) and {"cos", "sin"} <= _parameter_names(function):
            yield namespace, name


def _parameter_names(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # a builtin
        return set()


class FusedRotary:
    """Stands for one global function. A call of any form that was not probed goes to that function."""

    def __init__(self, namespace: dict[str, Any], name: str, match: RotaryMatch) -> None:
        self.namespace = namespace
        self.name = name
        self.original = namespace[name]
        self.match = match
        self.thread = 0

    def around(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for the attention's forward."""
        if self.namespace[self.name] is not self.original:  # the script has patched it
            return forward(*args, **kwargs)
        self.thread = get_ident()
        self.namespace[self.name] = self
        try:
            return forward(*args, **kwargs)
        finally:
            self.namespace[self.name] = self.original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        match = self.match
        is_probed = not kwargs or (len(kwargs) == 1 and kwargs.get("unsqueeze_dim") in match.heads_dims)
        if is_probed and len(args) == match.num_tensors + 2 and self.thread == get_ident():
            *tensors, cos, sin = args
            heads_dim = kwargs.get("unsqueeze_dim", 1)
            if isinstance(first := tensors[0], TokenShard) and self._fits(tensors, cos, sin, heads_dim):
                return self._on_own_tokens(first, args, kwargs)
            if all(type(x) is torch.Tensor for x in args) and self._fits(tensors, cos, sin, heads_dim):
                dtype = match.dtypes[tensors[0].dtype, cos.dtype]
                if torch.is_autocast_enabled(cos.device.type) and compute_dtype(cos) == tensors[0].dtype:
                    dtype = tensors[0].dtype  # float32 tables promote it, and attention would only cast it back
                results = _Rotate.apply(cos, sin, match.formula, heads_dim, dtype, *tensors)
                # The model may take a view of a result, as it could of the input.
                pairs = zip(tensors, results, strict=True)
                results = tuple(y.contiguous() if x.is_contiguous() else y for x, y in pairs)
                return results if match.num_tensors == 2 else results[0]
        return self.original(*args, **kwargs)

    def _on_own_tokens(self, first: TokenShard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        *tensors, cos, sin = args
        dim = 3 - kwargs.get("unsqueeze_dim", 1)
        if first.tokens.dim != dim:
            return self.original(*args, **kwargs)
        own = [*(first.own_part(x, dim) for x in tensors), first.own_part(cos, 1), first.own_part(sin, 1)]
        results = self(*own, **kwargs)
        return tuple(map(first.like, results)) if self.match.num_tensors == 2 else first.like(results)

    def _fits(self, tensors: list[torch.Tensor], cos: torch.Tensor, sin: torch.Tensor, heads_dim: int) -> bool:
        match = self.match
        if cos.dim() != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
            return False
        batch, length, width = cos.shape
        width *= 2 if match.formula.table == "half" else 1
        return (tensors[0].dtype, cos.dtype) in match.dtypes and all(
            x.dim() == 4
            and x.dtype == tensors[0].dtype
            and batch in (1, x.shape[0])
            and length == x.shape[3 - heads_dim]
            and width % 2 == 0
            and (width == x.shape[3] or (width < x.shape[3] and match.takes_partial))
            for x in tensors
        )
