"""An engine and its models, which live as long as the script keeps a model, and pass from one session to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import nn

from colo_plugin.config import Settings
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import ShardedModel
from colo_plugin.planner.estimate import Estimate

HOLDER = "_colo_holder"  # an attribute of each module of a sharded model


@dataclass(eq=False)
class SharedEngine:
    """Refers to no session, so a model that outlives its Trainer does not keep the Trainer alive."""

    engine: Engine
    given: Settings  # before the planner filled them in
    estimate: Estimate | None
    models: dict[nn.Module, ShardedModel] = field(default_factory=dict)
    is_spent: bool = False  # its last model was gathered

    def add(self, sharded: ShardedModel) -> None:
        root = sharded.root
        self.models[root] = sharded
        sharded.patches.set(root, "_colo_release", partial(self.release, root))
        for module in sharded.structure.modules.values():
            sharded.patches.set(module, HOLDER, Holder(self, root))

    def drop_graphs(self) -> None:
        """A pipeline keeps those that await a backward pass. They refer back to it, in a cycle that gc cannot see."""
        if self.engine.unscheduled:
            self.engine.unscheduled.clear()

    def release(self, model: nn.Module) -> None:
        self.models[model].unshard()
        del self.models[model]
        vars(model).pop("_is_accelerate_prepared", None)
        self.is_spent = not self.models


class Holder(NamedTuple):
    """Where a module is sharded, and as a part of which model."""

    shared: SharedEngine
    root: nn.Module


def holders_within(model: nn.Module) -> list[Holder]:
    return list(dict.fromkeys(vars(module)[HOLDER] for module in model.modules() if HOLDER in vars(module)))


def sharded_form(model: nn.Module) -> ShardedModel | None:
    """`None` for a plain model, and for a part of a sharded one."""
    holder = vars(model).get(HOLDER)
    return holder.shared.models.get(model) if holder else None


def hand_to_stock(model: nn.Module) -> None:
    """Without the plugin, a sharded model's gradients would never reach the optimizer."""
    for shared, root in holders_within(model):
        shared.release(root)
