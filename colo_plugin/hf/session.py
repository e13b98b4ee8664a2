"""One Accelerator's use of the plugin: its ranks, its engine and its sharded models."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Protocol

import torch
from torch import nn

from colo_plugin.comm.connections import ranks_per_machine, world_group
from colo_plugin.comm.dims import ParallelDims, layout_problems
from colo_plugin.comm.group import Group, world_size
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Settings, refuse
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.model import ShardedModel
from colo_plugin.engine.parallelize import parallelize
from colo_plugin.hf.devices import gpu_problems
from colo_plugin.hf.models import methods
from colo_plugin.hf.models.structure import describe, model_problems, pretrained_within
from colo_plugin.hf.options import ColoPlugin
from colo_plugin.planner.estimate import Estimate


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


class Driver(Protocol):
    """The training loop: a Trainer, or a script's own. `model` is the first to be prepared, if there is one yet."""

    timeout: timedelta

    def choose_layout(
        self, given: Settings, model: nn.Module | None, world: Group, device: torch.device
    ) -> tuple[Settings, Estimate | None]: ...

    def recomputes(self, model: nn.Module | None) -> bool: ...

    def trains(self, model: nn.Module) -> bool:
        """Whether a model that is first prepared for evaluation will be trained later."""


class DrivenPlugin(ColoPlugin):
    """What a Trainer passes on to its Accelerator. The Trainer then reports the problems, together with its own."""

    def __init__(self, plugin: ColoPlugin, driver: Driver) -> None:
        self._settings = plugin._settings
        self._problems = plugin._problems
        self.driver = driver


@dataclass(frozen=True)
class MixedPrecision:
    """What the Accelerator's `mixed_precision` means for the engine."""

    autocast_dtype: torch.dtype | None
    loss_scale: LossScale | None


class Session:
    """The mesh and the engine start when first needed: the planner needs the model, and the script may change it.

    Starting either takes every rank. `settings` are the user's until the mesh starts, and the planner's after.
    """

    def __init__(
        self, settings: Settings, problems: list[str], device: torch.device, precision: MixedPrecision, driver: Driver
    ) -> None:
        self.settings = settings
        self.own_problems = problems
        self.device = device
        self.precision = precision
        self.driver = driver
        self.models: dict[nn.Module, ShardedModel] = {}
        self.estimate: Estimate | None = None  # the planner's, for the report
        self.mesh: ParallelMesh | None = None
        self.engine: Engine | None = None

    def problems(self) -> list[str]:
        problems = self.own_problems + gpu_problems(self.device)
        problems += layout_problems(self.settings, launched_processes(), ranks_per_machine())
        if world_size() != launched_processes():
            problems.append(
                f"{launched_processes()} processes were launched, but they form a world of {world_size()}. "
                "Launch with `accelerate launch --config colo.yaml` or torchrun."
            )
        if self.device.type not in ("cpu", "cuda"):
            problems.append(f"{self.device.type} devices are not supported. Use CUDA, or set use_cpu=True.")
        return problems

    def ensure_mesh(self, model: nn.Module | None = None) -> ParallelMesh:
        if self.mesh is None:
            world = world_group(self.device, self.driver.timeout)
            if len(set(world.all_gather_object(repr(self.settings), "the plugin's settings"))) > 1:
                refuse(["The ranks were given different settings. Use the same colo: section and arguments on all."])
            self.settings, self.estimate = self.driver.choose_layout(self.settings, model, world, self.device)
            self.mesh = ParallelMesh(ParallelDims.of(self.settings, world.size), self.device, self.driver.timeout)
        return self.mesh

    def ensure_engine(self, model: nn.Module | None = None) -> Engine:
        if self.engine is None:
            mesh, precision = self.ensure_mesh(model), self.precision
            recomputes = self.driver.recomputes(model)
            self.engine = Engine(self.settings, mesh, recomputes, precision.autocast_dtype, precision.loss_scale)
        return self.engine

    def shard(self, model: nn.Module) -> ShardedModel:
        if model not in self.models:
            if any(hasattr(module, "_colo_release") for module in model.modules()):
                refuse(["This model is already sharded. Call colo_plugin.gather_model(model) before reusing it."])
            engine = self.ensure_engine(model)
            refuse(model_problems(model, self.settings))
            self.models[model] = sharded = parallelize(describe(model, self.settings), engine)
            sharded.patches.set(model, "_colo_release", partial(self._release, model))
            methods.install(sharded, pretrained_within(model))
        return self.models[model]

    def _release(self, model: nn.Module) -> None:
        self.models.pop(model).unshard()
        vars(model).pop("_is_accelerate_prepared", None)
        if not self.models:
            self.forget_models()

    def forget_models(self) -> None:
        self.models = {}
        self.engine = None
