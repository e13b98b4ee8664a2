"""One way to write a layout, for the start-up table, the planner and the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings

_CHOICES = ("zero_shard_degree", "placement", "schedule")
_SWITCHES = ("sequence_parallel", "offload_activations")


def name_axes(layout: Mapping[str, Any]) -> str:
    """The first four multiply to the world size. ep reuses the dp x cp ranks."""
    tp, pp, dp, cp, ep = (layout.get(f"{axis}_degree") or 1 for axis in ("tp", "pp", "dp", "cp", "ep"))
    return f"tp {tp} x pp {pp} x dp {dp} x cp {cp}, ep {ep}, ZeRO stage {layout.get('zero_stage') or 0}"


def name_options(layout: Mapping[str, Any]) -> list[str]:
    """By their keys in a `colo:` section."""
    choices = [f"{key} {layout[key]}" for key in _CHOICES if layout.get(key)]
    return choices + [key for key in _SWITCHES if layout.get(key)]


def name_layout(layout: Mapping[str, Any]) -> str:
    """`layout` is a `colo:` section with `dp_degree` added, as in a report."""
    return ", ".join([name_axes(layout), *name_options(layout)])


def name_settings(settings: Settings, world_size: int) -> str:
    return name_layout(settings.as_section() | {"dp_degree": ParallelDims.of(settings, world_size).dp})
