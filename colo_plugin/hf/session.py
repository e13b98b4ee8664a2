"""One Accelerator's use of the plugin: its ranks, its engine and its sharded models."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import Group, world_size
from colo_plugin.comm.topology import Topology
from colo_plugin.comm.watchdog import Watchdog
from colo_plugin.config import Settings, refuse
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import methods
from colo_plugin.hf.models.structure import describe, model_problems, pretrained_within


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def ranks_per_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


class Job:
    """The engine starts at its first use, since the planner needs the model and the script may still change it."""

    def __init__(self, settings: Settings, problems: list[str], device: torch.device, timeout: timedelta) -> None:
        self.settings, self.own_problems, self.device, self.timeout = settings, list(problems), device, timeout
        self.choose_layout: Callable[[Settings], Settings] = lambda settings: settings
        self.recomputes: Callable[[], bool] = lambda: False
        self.models: dict[nn.Module, ShardedModel] = {}
        self.estimate: Any = None  # the planner's, for the report
        self._topology: Topology | None = None
        self._engine: Engine | None = None

    def problems(self) -> list[str]:
        problems = self.own_problems + self.settings.layout_problems(launched_processes(), ranks_per_machine())
        if world_size() != launched_processes():
            problems.append(
                f"{launched_processes()} processes were launched, but they form a world of {world_size()}. "
                "Launch with `accelerate launch --config colo.yaml` or torchrun."
            )
        if self.device.type not in ("cpu", "cuda"):
            problems.append(f"{self.device.type} devices are not supported. Use CUDA, or set use_cpu=True.")
        return problems

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            if len(set(Group.of().collect(repr(self.settings), "the plugin's settings"))) > 1:
                refuse(["The ranks were given different settings. Use the same colo: section and arguments on all."])
            self.settings = self.choose_layout(self.settings)
            self._topology = Topology(self.settings.tp, self.settings.pp, self.device, self.timeout)
            self.watchdog = Watchdog()
        return self._topology

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            topology = self.topology
            self._engine = Engine(self.settings, topology, self.recomputes())
        return self._engine

    def shard(self, model: nn.Module) -> ShardedModel:
        if model not in self.models:
            if any(hasattr(module, "_colo_release") for module in model.modules()):
                refuse(["This model is already sharded. Call colo_plugin.gather_model(model) before reusing it."])
            engine = self.engine
            refuse(model_problems(model, self.settings))
            self.models[model] = sharded = ShardedModel(describe(model, self.settings), engine)
            sharded.patches.set(model, "_colo_release", partial(self._release, model))
            methods.install(sharded, pretrained_within(model))
        return self.models[model]

    def _release(self, model: nn.Module) -> None:
        self.models.pop(model).unshard()
        vars(model).pop("_is_accelerate_prepared", None)
        if not self.models:
            self.forget_models()

    def forget_models(self) -> None:
        self.models, self._engine = {}, None
