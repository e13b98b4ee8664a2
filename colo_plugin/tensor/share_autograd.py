"""The gradient of what a script computes from a sharded parameter, outside the model's forward."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from colo_plugin.tensor.share import Share


class ReadShare(torch.autograd.Function):
    """Lets a loss that is built from a parameter, such as a penalty on its norm, reach the parameter's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, flat: torch.Tensor, share: Share, is_block: bool) -> torch.Tensor:
        ctx.share = share
        ctx.is_block = is_block
        ctx.device = tensor.device
        return flat.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        if not ctx.is_block:
            _refuse_gradient(ctx.share)
        return grad.reshape(ctx.share.block_shape).to(ctx.device), None, None, None


class NoGradient(torch.autograd.Function):
    """A loss that is built from such a result would otherwise train nothing, in silence."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, result: torch.Tensor, share: Share) -> torch.Tensor:
        ctx.share = share
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> NoReturn:
        _refuse_gradient(ctx.share)


def _refuse_gradient(share: Share) -> NoReturn:
    raise RuntimeError(
        f"{share.name} is sharded, so only its use inside the model's forward has a gradient. Add a penalty's "
        "gradient to `.grad` before the step, or use weight_decay."
    )
