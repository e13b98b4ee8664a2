"""Splits the tokens where they enter a model's layers."""

from __future__ import annotations

from collections.abc import Callable

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure


def split_rows(
    structure: ModelStructure, cp: Group, meet: Callable[[str], None], context: PassContext, patches: Patches
) -> None:
    refuse(["cp_degree is not available yet. Remove it."] * (cp.size > 1))
