"""Saves a sharded optimizer's state, and loads it on any layout."""

from __future__ import annotations

import copy
import itertools
from dataclasses import asdict
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.files import EARLIER, CheckpointError, read_json
from colo_plugin.checkpoint.optimizer_state import (
    INDEX_NAME,
    MASTER,
    HeldState,
    SavedState,
    StockState,
    save_optimizer_state,
)
from colo_plugin.checkpoint.writer import Writer
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.engine.bnb_optimizers import Overrides, derives_from_bnb, join_pieces, overrides_of
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.optimizer import ShardedOptimizer
from colo_plugin.engine.whole_step import extent_of
from colo_plugin.tensor.layout import whole_block
from colo_plugin.zero.param_slice import ParamSlice

# These say how to compute, not what, so a checkpoint does not set them.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# A stock checkpoint does not name its optimizer, but these options tell the families apart.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "beta1", "beta2_decay"}


def _whole_extent(shape: torch.Size) -> Extent:
    return Extent(whole_block(shape), 0, shape.numel())


class OptimizerCheckpoint:
    """State is stored by each parameter's name and position in the whole, so no file depends on the layout."""

    def __init__(self, sharded: ShardedOptimizer) -> None:
        self.sharded = sharded
        self.optimizer = sharded.optimizer
        self.state = sharded.state
        self.engine = sharded.engine
        self.gradients = sharded.gradients

    def _names(self) -> list[list[str]]:
        """By group. A parameter outside the prepared models goes by its position."""
        return [
            [
                param.spec.name if (param := self.gradients.find(parameter)) else f"param_groups.{number}.{index}"
                for index, parameter in enumerate(group["params"])
            ]
            for number, group in enumerate(self.optimizer.param_groups)
        ]

    def _others(self) -> dict[str, torch.Tensor]:
        named = zip(itertools.chain(*self._names()), self.sharded.parameters(), strict=True)
        return {name: parameter for name, parameter in named if not self.gradients.find(parameter)}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        specs = [param.spec for param in self.gradients.params if param in self.sharded.members]
        ours = {spec.name: tuple(spec.shape) for spec in specs}
        return ours | {name: tuple(parameter.shape) for name, parameter in self._others().items()}

    def save(
        self, folder: Path, extra: dict[str, Any], group: Group | None = None, writer: Writer | None = None
    ) -> None:
        """Every rank of `group` calls it: the world, or one rank that holds all of the state."""
        self.sharded.follow_script()
        with self.engine.device.on_host():
            self.engine.store.weights.take_edits()
        held = {}
        for param_slice in self.sharded.slices():
            param = param_slice.param
            if param_slice.stop and self.gradients.is_owner(param):
                state = dict(self.state.held.get(param_slice.stepped, {}))
                if param.spec.dtypes.master:
                    state[MASTER] = param_slice.stepped
                held[param.spec.name] = HeldState.sort(state, param_slice.stepped.shape, extent_of(param_slice))
        for name, other in self._others().items() if self.engine.mesh.world.index == 0 else ():
            held[name] = HeldState.sort(self.state.get(other, {}), other.shape, _whole_extent(other.shape))
        owned = {
            each.slice.param.spec.name: self.state.get(parameter, {})
            for parameter, each in self.state.owned.items()
            if each.writer == world_rank() and each.slice.param in self.sharded.members
        }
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
        group = group or self.engine.mesh.world
        self.engine.device.synchronize()
        with self.engine.device.on_host(), self.engine.device.all_cores():
            save_optimizer_state(folder, held, owned, self._shapes(), about | extra, group, writer or Writer())

    def load(self, folder: Path, stock_name: str) -> dict[str, Any]:
        """Load the plugin's format, or else torch's from `stock_name`. Returns what the index says about the run."""
        with self.engine.mesh.world.failing_together(f"loading optimizer state from {folder}"):
            self.sharded.follow_script()
            saved = self._open(folder, stock_name)
            for group, options in zip(self.optimizer.param_groups, saved.about["param_groups"], strict=True):
                group.update({
                    key: tuple(value) if isinstance(value, list) else value
                    for key, value in options.items() if key not in _LOCAL_OPTIONS
                })  # fmt: skip
            overrides = overrides_of(self.optimizer) if derives_from_bnb(self.optimizer) else None
            for param_slice in self.sharded.slices():
                self._load_state(param_slice, saved, overrides)
            for name, other in self._others().items():
                held = saved.read(name, _whole_extent(other.shape))
                state = {
                    key: value.to(other.device, copy=True).view(other.shape) for key, value in held.elementwise.items()
                }
                self.state[other] = state | self._copy_of_others(held, other)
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
            self._thaw(read_json(folder / INDEX_NAME))
            saved = SavedState(folder, self._shapes())
        elif (folder / stock_name).exists():
            saved = StockState(folder / stock_name, self._names(), self._shapes())
        else:
            raise CheckpointError(
                f"{folder / INDEX_NAME} is missing, and so is {stock_name}: the checkpoint has no optimizer state. "
                "To go on with a fresh optimizer, load it with from_pretrained and train without resuming."
            )
        ours, groups = type(self.optimizer).__name__, saved.about["param_groups"]
        differing = (groups[0].keys() ^ self.optimizer.param_groups[0].keys()) & _TELLING_OPTIONS if groups else None
        if saved.about.get("optimizer", ours) != ours or len(groups) != len(self.optimizer.param_groups) or differing:
            raise CheckpointError(f"{saved.path} is for another optimizer than this {ours}, or other parameter groups.")
        for group, options in zip(self.optimizer.param_groups, groups, strict=True):
            for key in ("lr", "weight_decay"):
                value = options.get(key, 0)
                if isinstance(group.get(key), float) and not (
                    isinstance(value, Real | torch.Tensor) and isfinite(value)
                ):
                    raise CheckpointError(f"{saved.path} is damaged: {key} is {value!r}. {EARLIER}")
        return saved

    def _thaw(self, index: Any) -> None:
        """The script thawed these before the save, and will again, so their state needs its place now."""
        saved = index.get("parameters") if isinstance(index, dict) else None
        for param in self.gradients.sort(self.sharded.parameters())[0] if isinstance(saved, dict) else ():
            if param.spec.name in saved and not param.spec.is_trainable:  # type: ignore[operator]
                param.thaw()
        self.sharded.follow_script()

    def _copy_of_others(self, held: HeldState, stepped: torch.Tensor) -> dict[str, Any]:
        return {key: self.state.keep_other(stepped, key, value) for key, value in copy.deepcopy(held.other).items()}

    def _load_state(self, param_slice: ParamSlice, saved: SavedState | StockState, overrides: Overrides | None) -> None:
        param, stepped = param_slice.param, param_slice.stepped
        spec = param.spec
        if spec.dtypes.master:
            master = saved.read_master(spec.name, extent_of(param_slice)) if isinstance(saved, SavedState) else None
            if master is not None:
                stepped.copy_(master.view(stepped.shape))
        self.state.held.pop(self.state.key_of(param.public), None)
        owned = self.state.owned.get(param.public)
        if owned and not owned.is_mine:
            return
        extent = _whole_extent(spec.shape) if owned else extent_of(param_slice)
        pieces = saved.pieces(spec.name) if overrides and isinstance(saved, SavedState) else []
        if overrides and len(pieces) > 1 and "step" in pieces[0].other:
            held = join_pieces(self.optimizer, overrides[param.public], pieces, extent)
        else:
            held = saved.read(spec.name, extent)
        if owned:
            state = {key: value.view(spec.shape) for key, value in held.elementwise.items()} | held.other
            self.state[param.public] = state
        elif held.elementwise or held.other:
            state = {key: self.state.keep(param_slice, value, as_saved=True) for key, value in held.elementwise.items()}
            self.state.held[stepped] = state | self._copy_of_others(held, stepped)
