"""Muon for a model's hidden matrices, with AdamW for its embeddings, head and vectors, as one optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NUM_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's is scaled to it, so that one learning rate serves both.


class MuonWithAdamW(torch.optim.Optimizer):
    """Takes the steps of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")` and `torch.optim.AdamW`.

    Each of a stack of experts is a matrix of its own. Vectors have no weight decay.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        ends = _embeddings_and_head(model)
        hidden: list[nn.Parameter] = []
        outer: list[nn.Parameter] = []
        vectors: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_vector = parameter.dim() < 2 or name.endswith("bias")  # the experts' biases are stacked
                is_hidden = id(parameter) not in ends and "conv" not in name
                (vectors if is_vector else hidden if is_hidden else outer).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": hidden, "use_muon": True},
            {"params": outer},
            {"params": vectors, "weight_decay": 0.0},
        ]
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=betas, eps=eps, use_muon=False)
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            update = _muon_update if group["use_muon"] else _adamw_update
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    update(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _embeddings_and_head(model: nn.Module) -> set[int]:
    """The ids of their parameters, with any adapters on them."""
    ends: list[nn.Module | None] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        ends.append(getattr(model, getter)() if hasattr(model, getter) else None)
    return {id(parameter) for module in ends if module is not None for parameter in module.parameters()}


def _muon_update(weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(weight)
    average = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
    nesterov = grad.lerp(average, group["momentum"])
    shape = weight.shape[-2:]
    step_size = group["lr"] * _ADAMW_RMS * math.sqrt(max(shape))
    for matrix, direction in zip(weight.view(-1, *shape), nesterov.view(-1, *shape), strict=True):
        matrix.add_(_orthogonalized(direction), alpha=-step_size)


def _orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """Pushes the singular values towards 1. The Gram matrix is taken along the shorter side."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if is_tall else matrix).bfloat16()
    wide = wide / wide.norm().clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NUM_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


def _adamw_update(weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    beta1, beta2 = group["betas"]
    mean = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    size = square.div(1 - beta2 ** state["step"]).sqrt_().add_(group["eps"])
    weight.addcdiv_(mean, size, value=-group["lr"] / (1 - beta1 ** state["step"]))
