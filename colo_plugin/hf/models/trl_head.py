"""TRL scores tokens with an autograd function of its own, which under cp would get whole rows on every rank."""

from __future__ import annotations

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from colo_plugin.ops.tokens.shard import TokenShard
from colo_plugin.params.patches import Patches

_MODULE = "trl.trainer.utils"
_FUNCTION = "_ChunkedLogProbFunction"


def score_own_tokens(patches: Patches) -> None:
    """With another release of TRL there may be nothing to patch, which costs only time and memory."""
    module = sys.modules.get(_MODULE)
    if isinstance(function := getattr(module, _FUNCTION, None), type):
        patches.set(module, _FUNCTION, SimpleNamespace(apply=partial(_apply, function)))


def _apply(function: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> Any:
    """Every other tensor, given or returned, has one entry for each token."""
    if not isinstance(hidden, TokenShard) or hidden.tokens.dim:
        return function.apply(hidden, weight, bias, *rest)
    own = [hidden.own_part(x, 0) if isinstance(x, torch.Tensor) else x for x in rest]
    return tuple(x if x is None else hidden.like(x) for x in function.apply(hidden.local, weight, bias, *own))
