"""Refuses a script's edit that only some ranks made, which would change a part of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import refuse
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.reductions import fingerprint


def may_have_edits(params: Sequence[ManagedParam]) -> bool:
    return any(param.was_edited or param.was_handled for param in params)


def check_edits(params: Sequence[ManagedParam], mesh: ParallelMesh) -> None:
    """Every rank calls it. Plain replicas may differ, as under DDP."""
    mine = []
    for param in params:
        was_edited, was_handled = param.was_edited, param.was_handled
        mine += [was_edited, param.storage is not None and not was_edited, was_handled, not was_handled]
        param.forget_edits()
    flags = mesh.world.all_reduce_max(mine, "the script's edits")
    unsure = []
    for index, param in enumerate(params):
        if mesh.replica.size == 1 and param.spec.zero_stage == 0 and not param.spec.experts:
            continue
        edited, not_edited, handled, not_handled = flags[4 * index : 4 * index + 4]
        if edited and not_edited:
            _refuse(param)
        if handled and not_handled:
            unsure.append(param)
    # A plain tensor does not tell a read from a write, so its values are compared.
    fingerprints = [fingerprint(param.leaf) for param in unsure]
    for theirs in mesh.world.all_gather_object(fingerprints, "the edited weights") if unsure else ():
        for param, own, other in zip(unsure, fingerprints, theirs, strict=True):
            if own != other:
                _refuse(param)


def _refuse(param: ManagedParam) -> None:
    refuse([
        f"{param.spec.name}, its gradient or its optimizer state was edited on some ranks only, which changes a part "
        "of it. Edit it on every rank, or inside `with colo_plugin.gathered(model):`, which every rank enters."
    ])  # fmt: skip
