"""The hooks on the modules within a compiled layer.

A graph would lose a hook's effects, and dynamo does not notice one that is added later. So a script's hook keeps its
layer uncompiled. Those with which transformers collects outputs run after the graph, which returns what they want.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@lru_cache(maxsize=4096)
def _key_of(collecting: Callable[..., Any]) -> str:
    return inspect.getclosurevars(collecting).nonlocals.get("key", "")


def _collects(hook: Any) -> str:
    """The name of the output that it collects, if it is one of transformers' own and needs no input."""
    is_librarys = getattr(hook, "__module__", "") == "transformers.utils.output_capturing" and inspect.isfunction(hook)
    return _key_of(hook) if is_librarys and _key_of(hook) != "hidden_states" else ""


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{name}") for name in _TABLES)


class InnerHooks:
    """Those of one layer, as `update` last found them."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.members = members
        self.is_watched = False  # by a script
        self.collectors: dict[nn.Module, bool] = {}  # the modules with transformers' hooks, and whether any is active

    def update(self, wanted: Collection[str]) -> None:
        """`wanted` are the outputs that the running pass collects."""
        self.is_watched = False
        self.collectors = {}
        tables = [getattr(member, name) for member in self.members for name in _TABLES]  # scripts assign new ones
        if not any(tables):
            return
        self.is_watched = not all(_collects(hook) for table in tables for hook in table.values())
        for member in self.members:
            if hooks := member._forward_hooks.values():
                self.collectors[member] = any(_collects(hook) in wanted for hook in hooks)
