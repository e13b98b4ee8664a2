"""Gives the rank that writes a model its whole weights, while the other ranks serve them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import prompts
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.deferred import realize
from colo_plugin.tensor.flat_shard import FlatShard

State = dict[str, torch.Tensor]


def is_whole_here(sharded: ShardedModel) -> bool:
    return sharded.engine.holds_whole_weights or sharded.is_lent


def saving_group(sharded: ShardedModel) -> Group:
    """All ranks, once they have all arrived; or this one alone, if it has the whole model."""
    if is_whole_here(sharded):
        return Group.alone()
    sharded.engine.mesh.world.require_all("save_model or save_pretrained")
    return sharded.engine.mesh.world


@contextmanager
def on_the_writer(
    sharded: ShardedModel, group: Group, given: Mapping[str, torch.Tensor] | None
) -> Iterator[tuple[State | None, State | None]]:
    """The model's whole state, and the script's `given` one made whole. Both are `None` on the other ranks."""
    names = {
        param.public.elements: name
        for name, param in sharded.named_params().items()
        if isinstance(param.public, FlatShard)
    }
    own_names: dict[str, str] = {}
    wholes: State = {}
    for key, value in (given or {}).items():
        if isinstance(value, FlatShard) and value.elements in names:  # a weight itself, gathered when it is read
            own_names[key] = names[value.elements]
        elif isinstance(value, FlatShard):  # such as a moving average
            whole = value.detach().whole()  # type: ignore[attr-defined]
            wholes[key] = whole.cpu() if not group.index else whole.new_empty(0)
    with Patches() as patches:
        prompts.compute_prompts(sharded, patches)
        with sharded.gathering(group) as state:
            if state is None or given is None:
                yield state, None
            else:
                yield state, {**given, **wholes, **{key: state[name] for key, name in own_names.items()}}


def show(sharded: ShardedModel, modules: Iterable[nn.Module], state: State, patches: Patches, is_read: bool) -> None:
    """These modules get their entries of `state` as parameters, and are plain modules meanwhile."""
    entries = {param: state[name] for name, param in sharded.named_params().items() if name in state}
    shown: dict[ManagedParam, torch.Tensor] = {}
    for module in modules:
        params = {name: param for name, param in params_of(module).items() if param in entries}
        for param in params.values():
            if param not in shown:
                entry = entries[param]
                shown[param] = nn.Parameter(realize(entry), param.public.requires_grad) if is_read else entry
        plain = dict(module._parameters.items())
        patches.set(module, "_parameters", plain | {name: shown[param] for name, param in params.items()})
