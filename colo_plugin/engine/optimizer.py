"""Points the user's own optimizer at this rank's slices of the weights, and steps it."""

from __future__ import annotations

from dataclasses import asdict
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.files import EARLIER, CheckpointError
from colo_plugin.checkpoint.optimizer_state import (
    INDEX_NAME,
    MASTER,
    HeldState,
    SavedState,
    StockState,
    save_optimizer_state,
)
from colo_plugin.comm.group import world_rank
from colo_plugin.config import refuse
from colo_plugin.engine.elementwise import is_elementwise
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.memory.device import Kind
from colo_plugin.zero.param_slice import ParamSlice

# These say how to compute, not what, so a checkpoint does not set them.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# A stock checkpoint does not name its optimizer, but these options tell the families apart.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "beta1", "beta2_decay"}


def _extent(param_slice: ParamSlice) -> Extent:
    return Extent(param_slice.param.layout.block(world_rank()), param_slice.start, param_slice.stop)


class ShardedOptimizer:
    """The user's optimizer, with this rank's slices in place of its parameters. Its groups and options stay."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self.optimizer = optimizer
        self.engine = engine
        self.store = engine.store
        self.gradients = engine.gradients
        self.groups = [self.gradients.lookup(group["params"]) for group in optimizer.param_groups]
        self.members = {param for group in self.groups for param in group if param.spec.is_trainable}
        self._check()
        self._prefer_fused()
        old_states = {
            param: optimizer.state.pop(parameter, {})
            for group, params in zip(optimizer.param_groups, self.groups, strict=True)
            for parameter, param in zip(group["params"], params, strict=True)
        }
        self.counters_follow = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        self.store.attach_optimizer(optimizer.state, self.counters_follow)
        self.slices = {each.param: each for each in self.store.slices() if each.param in self.members}
        for group, params in zip(optimizer.param_groups, self.groups, strict=True):
            group["params"] = [self.slices[param].stepped for param in params if param in self.slices]
            group.pop("param_names", None)
        for param, param_slice in self.slices.items():
            self._set_state(param_slice, HeldState.cut(old_states[param], param.spec.shape, _extent(param_slice)))

    def _check(self) -> None:
        is_split = self.engine.mesh.replica.size > 1 or self.store.zero_stage > 0
        if is_split and not is_elementwise(self.optimizer, self.engine.context.device):
            refuse([
                f"{type(self.optimizer).__name__} is not elementwise: on shards it would take other steps than on "
                "whole weights. Use AdamW or another elementwise optimizer, or zero_stage=0 with no tp or pp."
            ])  # fmt: skip
        if isinstance(self.optimizer, torch.optim.Adam):
            self.store.require_room_for_moments()

    def _prefer_fused(self) -> None:
        if type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            for group in self.optimizer.param_groups:
                if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                    group["fused"] = True

    def step(self) -> bool:
        """Returns false if an fp16 overflow skipped the update, which all ranks then do."""
        self._check_nothing_changed()
        gradients, device = self.gradients, self.engine.device
        overflowed = gradients.loss_scale is not None and not gradients.norm().isfinite()
        shards = gradients.shards(self.members)
        with device.on_host():
            self.store.before_update()
        if not overflowed:
            for param_slice, grad in shards:
                param_slice.stepped.grad = grad
            with device.stepping():
                self.optimizer.step()
        for param_slice, _ in shards:
            param_slice.stepped.grad = None
        del shards
        self.store.count_optimizer_state()
        self.engine.statistics.sample("optimizer")
        if gradients.loss_scale:
            gradients.loss_scale.update(overflowed)
        gradients.clear()
        with device.on_host():
            self.store.after_update()
        self.engine.finish_step()
        return not overflowed

    def _check_nothing_changed(self) -> None:
        thawed = [p.spec.name for p in self.gradients.params if p.public.requires_grad and not p.spec.is_trainable]
        if thawed or len(self.optimizer.param_groups) != len(self.groups):
            raise RuntimeError(
                f"{thawed[0] if thawed else 'A parameter group'} became trainable after the model was sharded. "
                "Start with it trainable, and freeze it for the steps in which it should not learn."
            )
        if not self.store.is_attached_to(self.optimizer.state):
            raise RuntimeError("ColoPlugin steps one optimizer. Put all parameters in one, in several groups.")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {param.spec.name: tuple(param.spec.shape) for param in self.gradients.params if param in self.members}

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        held = {}
        for param, param_slice in self.slices.items():
            if self.gradients.is_owner(param):
                state = dict(self.optimizer.state.get(param_slice.stepped, {}))
                if param.spec.dtypes.master:
                    state[MASTER] = param_slice.stepped
                held[param.spec.name] = HeldState.sort(state, param_slice.stepped.shape, _extent(param_slice))
        loss_scale = self.gradients.loss_scale
        about = {
            "optimizer": type(self.optimizer).__name__,
            "param_groups": [
                {
                    key: v.item() if isinstance(v, torch.Tensor) else v
                    for key, v in g.items()
                    if key not in _LOCAL_OPTIONS
                }
                for g in self.optimizer.param_groups
            ],
            "loss_scale": asdict(loss_scale) if loss_scale else None,
            "num_updates": self.engine.context.state.num_updates,
            "seed": self.engine.seed,
        }
        with self.engine.device.on_host():
            save_optimizer_state(folder, held, self._shapes(), about | extra, self.engine.mesh.world)

    def load(self, folder: Path, stock_name: str) -> dict[str, Any]:
        """Load the plugin's format, or else torch's from `stock_name`. Returns what the index says about the run."""
        with self.engine.mesh.world.failing_together(f"loading optimizer state from {folder}"):
            saved = self._open(folder, stock_name)
            for group, options in zip(self.optimizer.param_groups, saved.about["param_groups"], strict=True):
                group.update({
                    key: tuple(value) if isinstance(value, list) else value
                    for key, value in options.items() if key not in _LOCAL_OPTIONS
                })  # fmt: skip
            for param, param_slice in self.slices.items():
                self._set_state(param_slice, saved.read(param.spec.name, _extent(param_slice)))
        about = saved.about
        if about.get("loss_scale") and self.gradients.loss_scale:
            self.gradients.loss_scale = LossScale(**about["loss_scale"])
        self.engine.seed = about.get("seed", self.engine.seed)
        self.engine.num_forwards = 0
        self.engine.context.start_step(about.get("num_updates", 0))
        return about

    def _open(self, folder: Path, stock_name: str) -> SavedState | StockState:
        saved: SavedState | StockState
        if (folder / INDEX_NAME).exists():
            saved = SavedState(folder, self._shapes())
        elif (folder / stock_name).exists():
            names = [[param.spec.name for param in group] for group in self.groups]
            saved = StockState(folder / stock_name, names, self._shapes())
        else:
            raise CheckpointError(
                f"{folder / INDEX_NAME} is missing, and so is {stock_name}: the checkpoint has no optimizer state. "
                "To go on with a fresh optimizer, load it with from_pretrained and train without resuming."
            )
        ours, groups = type(self.optimizer).__name__, saved.about["param_groups"]
        differing = (groups[0].keys() ^ self.optimizer.param_groups[0].keys()) & _TELLING_OPTIONS if groups else None
        if saved.about.get("optimizer", ours) != ours or len(groups) != len(self.groups) or differing:
            raise CheckpointError(f"{saved.path} is for another optimizer than this {ours}, or other parameter groups.")
        for group, options in zip(self.optimizer.param_groups, groups, strict=True):
            for key in ("lr", "weight_decay"):
                value = options.get(key, 0)
                if isinstance(group.get(key), float) and not (
                    isinstance(value, Real | torch.Tensor) and isfinite(value)
                ):
                    raise CheckpointError(f"{saved.path} is damaged: {key} is {value!r}. {EARLIER}")
        return saved

    def _set_state(self, param_slice: ParamSlice, held: HeldState) -> None:
        parameter, device = param_slice.stepped, self.engine.device
        place = self.store.place_of(param_slice.param)
        master = held.elementwise.pop(MASTER, None)
        if master is not None and param_slice.param.spec.dtypes.master:
            parameter.copy_(master.view(parameter.shape))
        state = {}
        for key, value in held.elementwise.items():
            dtype = parameter.dtype if value.is_floating_point() else value.dtype
            state[key] = device.empty(parameter.numel(), dtype, place, Kind.OPTIMIZER).view(parameter.shape)
            state[key].copy_(value.reshape(parameter.shape))
        for key, value in held.other.items():
            is_tensor = isinstance(value, torch.Tensor)
            follows = is_tensor and (value.dim() or self.counters_follow)
            state[key] = value.to(parameter.device if follows else "cpu", copy=True) if is_tensor else value
        self.optimizer.state.pop(parameter, None)
        if state:
            self.optimizer.state[parameter] = state
