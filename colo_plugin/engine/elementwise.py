"""Finds out whether an optimizer gives the same update on pieces of a tensor as on the whole."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import optim

KNOWN_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adadelta,
)  # fmt: skip


def is_elementwise(optimizer: optim.Optimizer, device: torch.device) -> bool:
    if type(optimizer) in KNOWN_ELEMENTWISE:
        return True
    generator = torch.Generator().manual_seed(0)
    # Rows and columns of very different sizes, so that any statistic over them shows.
    sizes = torch.logspace(-2, 1, 96).unsqueeze(1) * torch.logspace(-1, 1, 96)
    start, *grads = (torch.randn(4, 96, 96, generator=generator) * sizes).to(device)
    try:
        whole = _update(optimizer, start, grads)
        cuts = (slice(0, 1000), slice(1000, None))
        pieces = [_update(optimizer, start.flatten()[cut], [grad.flatten()[cut] for grad in grads]) for cut in cuts]
    except Exception:  # it needs matrices, a closure, or arguments that cannot be guessed
        return False
    return bool(whole.any()) and bool((torch.cat(pieces) - whole.flatten()).norm() <= 1e-4 * whole.norm())


def _update(optimizer: optim.Optimizer, start: torch.Tensor, grads: list[torch.Tensor]) -> torch.Tensor:
    parameter, accepted = torch.nn.Parameter(start.clone()), inspect.signature(type(optimizer)).parameters
    options = {key: copy.copy(value) for key, value in optimizer.defaults.items() if key in accepted}
    kind: Any = type(optimizer)
    twin = kind([parameter], **options | ({"lr": 0.1} if options.get("lr") is not None else {}))
    if callable(train := getattr(twin, "train", None)):
        train()
    for grad in grads:
        parameter.grad = grad.clone()
        twin.step()
    return parameter.detach() - start
