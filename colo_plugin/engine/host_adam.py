"""Takes Adam's step on offloaded slices a chunk at a time, so that the next forward pass can start on the first."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim.adam import adam

_STATE = ("exp_avg", "exp_avg_sq", "step")
Update = Callable[[], None]


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step is torch's fused kernel and nothing else. A scheduler's wrapper only notes the call."""
    step = vars(optimizer).get("step")
    is_stock = step is None or (hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step)
    is_fused = all(group.get("fused") and not group.get("amsgrad") for group in optimizer.param_groups)
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and is_stock and is_fused


def adam_update(
    weights: torch.Tensor, grad: torch.Tensor, group: Mapping[str, Any], state: Mapping[str, Any]
) -> Update | None:
    """With the group's options as they are now. `None` until the optimizer's own step has made the state."""
    if any(key not in state for key in _STATE):
        return None
    exp_avg, exp_avg_sq, step = ([state[key]] for key in _STATE)
    beta1, beta2 = map(float, group["betas"])
    return partial(
        adam,
        [weights],
        [grad],
        exp_avg,
        exp_avg_sq,
        [],
        step,
        fused=True,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=float(group["lr"]),
        weight_decay=group["weight_decay"],
        decoupled_weight_decay=group["decoupled_weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
