"""Tells a script's module hooks from those that only serve the model."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# The plugin's own; those that collect a model's outputs; and those of prune and weight_norm, which read weights only.
_BLIND = ("colo_plugin.", "transformers.utils.output_capturing", "torch.nn.utils.")


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether a forward or backward hook would see the inputs, outputs or gradients of any of these."""
    if _any_watches(
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    ):
        return True
    return any(
        _any_watches(m._forward_pre_hooks, m._forward_hooks, m._backward_pre_hooks, m._backward_hooks)
        for m in modules
        if m._forward_pre_hooks or m._forward_hooks or m._backward_pre_hooks or m._backward_hooks
    )


def _any_watches(*tables: dict[int, Any]) -> bool:
    return any(tables) and any(_watches(hook) for table in tables for hook in table.values())


def _watches(hook: Any) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return not str(getattr(hook, "__module__", "")).startswith(_BLIND)
