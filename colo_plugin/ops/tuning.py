"""Puts a model's linear layers on the tuned path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from colo_plugin.ops.four_bit import FourBitLinear
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.ops.logits import Head
from colo_plugin.params.four_bit import FORMAT
from colo_plugin.params.module_view import ParameterView, params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, replace_forward
from colo_plugin.params.structure import ModelStructure


def tune_linears(
    structure: ModelStructure, patches: Patches, make_head: Callable[[LocalLinear], Forward] = Head
) -> dict[nn.Module, LocalLinear]:
    linears = {module: _local_linear(module) for module in structure.linears if params_of(module)}
    for module, linear in linears.items():
        kernel = make_head(linear) if module in structure.heads else linear
        replace_forward(module, partial(_run, module, kernel, len(params_of(module))), patches)
    return linears


def _local_linear(module: nn.Module) -> LocalLinear:
    return FourBitLinear(module) if FORMAT in vars(module) else LocalLinear(module)


def _run(module: nn.Module, kernel: Forward, num_params: int, /, *args: Any, **kwargs: Any) -> Any:
    """Pruning, for one, takes the weight away and computes another in its place."""
    if len(params_of(module)) < num_params and isinstance(module._parameters, ParameterView):
        return type(module).forward(module, *args, **kwargs)
    return kernel(*args, **kwargs)
