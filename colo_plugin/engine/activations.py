"""Applies `offload_activations` to a model, and readies its MLPs for long rows."""

from __future__ import annotations

from functools import partial

from colo_plugin.activations.tiles import Tiles
from colo_plugin.compiled.layers import compiler_of
from colo_plugin.engine.engine import Engine
from colo_plugin.params.patches import Patches
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor_parallel.hooks import is_watched


def offload_activations(structure: ModelStructure, engine: Engine, patches: Patches) -> None:
    if engine.offloader:
        engine.offloader.install(structure, patches)
    tp = engine.mesh.tp
    if engine.settings.sequence_parallel and tp.size > 1:  # its MLPs scatter their output by the whole row's length
        return
    smallest_device = -tp.all_reduce_max([-engine.device.capacity], "the devices' memory")[0]
    tiles = Tiles(structure, engine.context, smallest_device, engine.autocast_dtype, is_watched, patches)
    engine.before_forward(partial(_begin_pass, structure, tiles), patches)


def _begin_pass(structure: ModelStructure, tiles: Tiles, num_tokens: int) -> None:
    # A layer with tiles runs uncompiled, which fullgraph=True forbids.
    if not any(backend.request.is_strict for backend in compiler_of(structure.root).backends):
        tiles.begin_pass(num_tokens)
