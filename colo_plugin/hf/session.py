"""One Accelerator's use of the plugin: its ranks, its engine and its sharded models."""

from __future__ import annotations

import copy
import gc
import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import torch
from torch import nn

from colo_plugin.checkpoint.snapshot import Snapshot
from colo_plugin.checkpoint.writer import SnapshotWriter
from colo_plugin.comm.connections import background_group, ranks_per_machine, world_group
from colo_plugin.comm.dims import ParallelDims, layout_problems
from colo_plugin.comm.group import Group, world_size
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Settings, refuse
from colo_plugin.engine.copying import allow_copies
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.model import ShardedModel
from colo_plugin.engine.parallelize import parallelize
from colo_plugin.hf.accelerator import ddp
from colo_plugin.hf.devices import gpu_problems
from colo_plugin.hf.models import attention, methods
from colo_plugin.hf.models.structure import describe, model_problems, pretrained_within
from colo_plugin.hf.options import ColoPlugin
from colo_plugin.hf.sharing import HOLDER, SharedEngine, holders_within
from colo_plugin.params.four_bit_parts import take_apart
from colo_plugin.planner.estimate import Estimate

_ENGINES: weakref.WeakSet[SharedEngine] = weakref.WeakSet()


def _nothing() -> None:
    return None


def _free_dropped_engines() -> None:
    """A model and its engine refer to each other, so a dropped one may still fill the device."""
    if _ENGINES:
        deque(map(SharedEngine.drop_graphs, _ENGINES), maxlen=0)
        gc.collect()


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
        self.given = settings
        self.settings = settings
        self.own_problems = problems
        self.device = device
        self.precision = precision
        self.driver = driver
        self.main_model: Callable[[], nn.Module | None] = _nothing  # a Trainer's, which it prepares late
        self.estimate: Estimate | None = None  # the planner's, for the report
        self.mesh: ParallelMesh | None = None
        self.unsynced: set[int] = set()  # the ids of the models that are inside `no_sync`
        self.snapshot = Snapshot()  # empty until async_save fills it
        self._shared: SharedEngine | None = None
        self._let_go: Callable[[], SharedEngine | None] = _nothing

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

    @property
    def shared(self) -> SharedEngine | None:
        return None if self._shared is None or self._shared.is_spent else self._shared

    @property
    def engine(self) -> Engine | None:
        return self.shared.engine if self.shared else None

    @property
    def models(self) -> dict[nn.Module, ShardedModel]:
        return self.shared.models if self.shared else {}

    def ensure_mesh(self, model: nn.Module | None = None) -> ParallelMesh:
        if self.mesh is None and (main := self.main_model()) is not None:
            self.claim(main)  # the planner cannot read a sharded model
        if self.mesh is None:
            world = world_group(self.device, self.driver.timeout)
            if len(set(world.all_gather_object(repr(self.settings), "the plugin's settings"))) > 1:
                refuse(["The ranks were given different settings. Use the same colo: section and arguments on all."])
            self.settings, self.estimate = self.driver.choose_layout(self.settings, model, world, self.device)
            self.mesh = ParallelMesh(ParallelDims.of(self.settings, world.size), self.device, self.driver.timeout)
        return self.mesh

    def ensure_engine(self, model: nn.Module | None = None) -> Engine:
        """`model` is about to be sharded. Without one, the script goes on with the models that it has."""
        return self._ensure_shared(model).engine

    def _ensure_shared(self, model: nn.Module | None) -> SharedEngine:
        if self.shared is None and model is None:
            self._shared = self._let_go()
        mesh, precision = self.ensure_mesh(model), self.precision
        if (shared := self.shared) is None:
            _free_dropped_engines()
            recomputes = self.driver.recomputes(model)
            engine = Engine(self.settings, mesh, recomputes, precision.autocast_dtype, copy.copy(precision.loss_scale))
            shared = self._shared = SharedEngine(engine, self.given, self.estimate)
            self._let_go = _nothing
            _ENGINES.add(shared)
        return shared

    def snapshot_writer(self) -> SnapshotWriter:
        """For one save. Every rank calls it, once the last save has been written."""
        self.snapshot.restart(self.ensure_engine().device.pinned_bytes)
        return SnapshotWriter(self.snapshot, background_group(self.driver.timeout))

    def shard(self, model: nn.Module) -> ShardedModel:
        model = ddp.unwrap(model)
        if not self.claim(model):
            shared = self._ensure_shared(model)
            refuse(model_problems(model, self.settings))
            take_apart(model, self.device)
            sharded = parallelize(describe(model, self.settings), shared.engine)
            shared.add(sharded)
            methods.install(sharded, pretrained_within(model))
            attention.install(sharded)
            allow_copies(sharded)
        if model not in self.models:
            refuse(["This module is a part of a sharded model. Pass the whole model, or gather_model it first."])
        return self.models[model]

    def claim(self, model: nn.Module) -> bool:
        """Take over a model that was sharded before: with its engine if that suits, or else gathered.

        Returns whether it is now one of this session's models, or a part of one.
        """
        if (holder := vars(model).get(HOLDER)) and holder.shared is self.shared:
            return True
        for shared, root in holders_within(model):
            if root == model and self._can_share(shared) and shared.models[root].is_as_planned():
                self._shared = shared
                self.settings = shared.engine.settings
                self.estimate = shared.estimate
                self.mesh = shared.engine.mesh
            else:
                shared.release(root)
        return model in self.models

    def _can_share(self, shared: SharedEngine) -> bool:
        engine = shared.engine
        if self.engine is not None or shared is self._let_go():
            return self.engine is None
        if self.mesh is not None:
            is_same_layout = self.settings == engine.settings
        else:  # the planner changes a Trainer's accumulation when it splits the model, so it has to run again
            is_same_layout = self.given == shared.given and engine.settings.splits_model == self.given.splits_model
        return (
            is_same_layout
            and len(shared.models) == 1  # an engine never frees a model, so an earlier reference model would stay
            and (self.device, self.driver.timeout) == (engine.mesh.device, engine.mesh.timeout)
            and self.precision.autocast_dtype == engine.autocast_dtype
        )

    def let_go(self) -> None:
        """The models live only as long as the script keeps them, and the next one gets an engine of its own."""
        shared = self.shared
        # A teacher may serve the next model too, and two models in one pipeline step need one engine.
        if shared and not (shared.engine.pipeline and len(shared.models) > 1):
            shared.drop_graphs()
            self._shared = None
            self._let_go = weakref.ref(shared)

    def forget_models(self) -> None:
        self._shared = None
        self._let_go = _nothing
