"""Puts a model's linear layers on the tuned path."""

from __future__ import annotations

from torch import nn

from colo_plugin.ops.linear import LocalLinear
from colo_plugin.ops.logits import Head
from colo_plugin.params.parameter import params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import replace_forward
from colo_plugin.params.structure import ModelStructure


def tune_linears(structure: ModelStructure, patches: Patches) -> dict[nn.Module, LocalLinear]:
    linears = {module: LocalLinear(module) for module in structure.linears if params_of(module)}
    for module, linear in linears.items():
        replace_forward(module, Head(linear) if module in structure.heads else linear, patches)
    return linears
