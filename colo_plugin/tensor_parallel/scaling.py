"""Scales a gradient and not its value."""

from __future__ import annotations

from typing import Any

import torch


class ScaleGradient(torch.autograd.Function):
    """A weight whose gradients are summed over tp takes 1/tp of one that every rank computed whole."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad * ctx.factor, None
