"""Makes a recomputation see a block as its forward pass did, though the script has switched its mode or adapters."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward

_SCALARS = (bool, int, float, str)


def _is_setting(value: Any) -> bool:
    """Such as `training`, and peft's active adapters and their scales."""
    if type(value) in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(items) and all(type(item) in _SCALARS for item in items)
    return type(value) in _SCALARS


def as_it_is_now(block: nn.Module, forward: Forward) -> Forward:
    settings = [
        (member, name, copy.copy(value))
        for member in block.modules()
        for name, value in vars(member).items()
        if _is_setting(value)
    ]

    def run(*args: Any) -> Any:
        with Patches() as patches:
            for member, name, value in settings:
                if vars(member).get(name) != value:
                    patches.set(member, name, value)
            return forward(*args)

    return run
