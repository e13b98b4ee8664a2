"""RMSNorm and its relatives as one kernel each way, which keeps only the input."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from colo_plugin.ops.compiled import Kernel
from colo_plugin.ops.fused import probing
from colo_plugin.ops.fused.probing import ResultDtypes, Witness
from colo_plugin.ops.linear import as_rows
from colo_plugin.ops.tokens.shard import TokenShard, on_own_tokens

_WIDTH = 24  # at which a norm with no weight is probed


class Formula(NamedTuple):
    """x / sqrt(mean(x²) + eps) * (offset + weight), in float32."""

    eps: float
    offset: float  # Gemma's is 1
    centers: bool  # the mean is subtracted first, as in a LayerNorm with no bias


def _normalize(x: torch.Tensor, eps: float, centers: bool) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.float()
    if centers:
        x = x - x.mean(-1, keepdim=True)
    scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    return x * scale, scale


def _norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype
) -> torch.Tensor:
    unit, _ = _normalize(x, eps, centers)
    return (unit if weight is None else unit * (weight.float() + offset)).to(dtype)


def _norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    offset: float,
    centers: bool,
    learns: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    unit, scale = _normalize(x, eps, centers)
    grad = grad.float()
    slope = grad if weight is None else grad * (weight.float() + offset)
    slope = (slope - unit * (slope * unit).mean(-1, keepdim=True)) * scale
    if centers:
        slope = slope - slope.mean(-1, keepdim=True)
    return slope.to(x.dtype), (grad * unit).sum(0).to(weight.dtype) if learns and weight is not None else None


_FORWARD = Kernel(_norm, (0,))
_BACKWARD = Kernel(_norm_backward, (0,), (0,))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, formula: Formula, dtype: torch.dtype
    ) -> torch.Tensor:
        ctx.formula = formula
        ctx.save_for_backward(x, weight)
        rows = _FORWARD(as_rows(x), weight, *formula, dtype)
        return rows.view_as(x).detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        learns = ctx.needs_input_grad[1]
        grad_x, grad_weight = _BACKWARD(as_rows(grad), as_rows(x), weight, *ctx.formula, learns)
        return grad_x.view_as(x), grad_weight, None, None


def norm(formula: Formula, dtype: torch.dtype, x: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    if x.dim() == 4 and x.stride(1) < x.stride(2):  # heads that were moved in front of the tokens, with no copy
        return _Norm.apply(x.transpose(1, 2), weight, formula, dtype).transpose(1, 2)
    return _Norm.apply(x, weight, formula, dtype)


class NormMatch(NamedTuple):
    formula: Formula
    weight_name: str | None
    width: int | None
    dtypes: ResultDtypes


def match_norm(module: nn.Module) -> NormMatch | None:
    weights = {name: weight for name, weight in module._parameters.items() if weight is not None}
    epsilons = [value for value in probing.settings_of(module).values() if type(value) is float and 0 < value < 0.1]
    if not epsilons or module._modules or len(weights) > 1 or any(weight.dim() != 1 for weight in weights.values()):
        return None
    name = next(iter(weights), None)
    width = weights[name].shape[0] if name else _WIDTH
    absent = probing.unwatched_members(module) | dict.fromkeys(module._parameters)

    def own(is_training: bool, x: torch.Tensor, *weight: torch.Tensor) -> torch.Tensor:
        members = absent | dict(zip(weights, weight, strict=True)) | {"training": is_training}
        return probing.call_stand_in(module, members, x)

    weight = [probing.noise(width) for _ in weights]
    samples = [(probing.rows_of_all_sizes(*shape, width), *weight) for shape in ((9,), (2, 5), (2, 3, 2))]
    wanted = [(inputs, probing.observe(partial(own, mode), inputs)) for inputs in samples for mode in (True, False)]
    for formula in itertools.starmap(Formula, itertools.product(epsilons, (0.0, 1.0), (False, True))):
        fused = partial(norm, formula, torch.float32)
        if all(want and probing.agree(probing.observe(fused, inputs), want) for inputs, want in wanted):
            x = probing.noise(2, width)
            dtypes = probing.result_dtypes(lambda ours, its: own(True, x.to(ours), *(w.to(its) for w in weight)))  # noqa: B023
            return NormMatch(formula, name, width if name else None, dtypes)
    return None


class FusedNorm:
    """A norm's forward. A call of any form that was not probed goes to the module's own."""

    def __init__(self, module: nn.Module, match: NormMatch) -> None:
        self.module = module
        self.match = match
        self.witness = Witness(module)
        self.can_narrow: Callable[[], bool] = lambda: False  # whether the result will only be cast by autocast

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        formula, name, width, dtypes = self.match
        x = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(x, TokenShard) and self.witness.holds():
            return on_own_tokens(self, x)
        # The module's own result would keep a transposed input's strides, on which a later view may rely.
        if type(x) is torch.Tensor and x.dim() and x.stride(-1) == 1 and self.witness.holds():
            weight = getattr(module, name) if name else None
            dtype = dtypes.get((x.dtype, x.dtype if weight is None else weight.dtype))
            if dtype and (weight is None or weight.shape == x.shape[-1:] == (width,)):
                if torch.is_autocast_enabled(x.device.type) and module.training and self.can_narrow():
                    dtype = torch.get_autocast_dtype(x.device.type)
                return norm(formula, dtype, x, weight)
        return type(module).forward(module, *args, **kwargs)
