"""An optimizer whose model has moved on: it follows the model when it is prepared again, and cannot step before."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from colo_plugin.checkpoint.extent import Extent, assemble
from colo_plugin.checkpoint.optimizer_state import HeldState
from colo_plugin.comm.group import world_rank
from colo_plugin.config import refuse
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import successor_of
from colo_plugin.engine.optimizer import ShardedOptimizer
from colo_plugin.hf.accelerator.stepping import ColoOptimizer
from colo_plugin.hf.session import Session
from colo_plugin.params.parameter import ManagedParam, params_of

MOVED_ON = (
    "Since its optimizer was prepared, the model was gathered or restructured, taken over by another Trainer or "
    "Accelerator, or dropped by free_memory(). Call train() anew, or pass both to accelerator.prepare again."
)


def _is_managed(param: ManagedParam) -> bool:
    module, attribute = param.owners[0]
    return params_of(module).get(attribute) is param


def is_stale(optimizer: ColoOptimizer) -> bool:
    """Whether its model has been gathered since it was prepared."""
    return not all(_is_managed(group[0]) for group in optimizer.sharded.groups if group)


def parameters_of(optimizer: ColoOptimizer) -> list[list[torch.Tensor]]:
    """By group, as the model has them now."""
    return [[successor_of(param.public) for param in group] for group in optimizer.sharded.groups]


def follow_successors(optimizer: torch.optim.Optimizer) -> None:
    """For one that was made while its model was in an earlier layout."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := successor_of(old)) is not old:
                group["params"][index] = new
                optimizer.state[new] = optimizer.state.pop(old, {})


def carry_over(optimizer: ColoOptimizer, engine: Engine) -> None:
    """Shard it anew, with its state. Every rank calls it."""
    old, raw, groups = optimizer.sharded, optimizer.optimizer, parameters_of(optimizer)
    engine.gradients.lookup(parameter for group in groups for parameter in group)  # fails before anything changes
    states = {successor_of(param.public): _take_whole_state(old, param) for group in old.groups for param in group}
    for group, parameters in zip(raw.param_groups, groups, strict=True):
        group["params"] = parameters
    raw.state.update(states)
    optimizer.sharded = ShardedOptimizer(raw, engine)


def _take_whole_state(sharded: ShardedOptimizer, param: ManagedParam) -> dict[str, Any]:
    mine = None
    if param_slice := sharded.slices.get(param):
        state = sharded.optimizer.state.pop(param_slice.stepped, {})
        on_host = {key: value.cpu() if torch.is_tensor(value) else value for key, value in state.items()}
        extent = Extent(param.layout.block(world_rank()), param_slice.start, param_slice.stop)
        if state and sharded.engine.gradients.is_owner(param):
            mine = HeldState.sort(on_host, param_slice.stepped.shape, extent)
    parts = [part for part in sharded.engine.mesh.world.all_gather_object(mine, "the optimizer's state") if part]
    if not parts:
        return {}
    return parts[0].other | {
        key: assemble(param.spec.shape, value.dtype, [(part.extent, part.elementwise[key]) for part in parts])
        for key, value in parts[0].elementwise.items()
    }


def check_steps(optimizer: ColoOptimizer, session: Session) -> None:
    """The session that prepared it last is the one that counts."""
    if "colo_check" not in vars(optimizer):
        optimizer.colo_check = _StepCheck(optimizer, session)
        optimizer.optimizer.register_step_pre_hook(optimizer.colo_check)
    optimizer.colo_check.session = weakref.ref(session)


class _StepCheck:
    """A hook that stops a step which would train something else than stock's. It keeps nothing alive."""

    def __init__(self, optimizer: ColoOptimizer, session: Session) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.session = weakref.ref(session)

    def __call__(self, *_: Any) -> None:
        optimizer, session = self.optimizer(), self.session()
        if optimizer is None or session is None:
            return
        engine = optimizer.sharded.engine
        if is_stale(optimizer) or session.engine not in (None, engine):
            refuse([MOVED_ON])
        if session.unsynced and engine.mesh.batch.size > 1:
            trained = (root for root, model in session.models.items() if optimizer.sharded.members & {*model.params})
            if not session.unsynced.isdisjoint(map(id, trained)):
                refuse([
                    "An optimizer step inside no_sync, as under LocalSGD, would update each replica by its own "
                    "gradient, and the plugin keeps the replicas equal. Step outside no_sync."
                ])  # fmt: skip
