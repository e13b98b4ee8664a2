"""Applies `offload_activations` to a model."""

from __future__ import annotations

from colo_plugin.config import refuse
from colo_plugin.engine.engine import Engine
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure


def offload_activations(structure: ModelStructure, engine: Engine, patches: Patches) -> None:
    refuse(["offload_activations is not available yet. Remove it."] * bool(engine.settings.offload_activations))
