"""Points the user's own optimizer at this rank's pieces of the weights, and steps it."""

from __future__ import annotations

from collections.abc import Iterator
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
from colo_plugin.zero.chunk import Chunk, Piece

# These say how to compute, not what, so a checkpoint does not set them.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# A stock checkpoint does not name its optimizer, but these options tell the families apart.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "beta1", "beta2_decay"}


def _extent(piece: Piece) -> Extent:
    return Extent(piece.weight.layout.block(world_rank()), piece.start, piece.stop)


class ShardedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self.optimizer, self.engine, self.store, self.gradients = optimizer, engine, engine.store, engine.gradients
        self.groups = [self.gradients.lookup(group["params"]) for group in optimizer.param_groups]
        self.members = {weight for group in self.groups for weight in group if weight.is_trainable}
        self._check()
        self._prefer_fused()
        old_states = {
            weight: optimizer.state.pop(parameter, {})
            for group, weights in zip(optimizer.param_groups, self.groups, strict=True)
            for parameter, weight in zip(group["params"], weights, strict=True)
        }
        for chunk in self.store.chunks:
            if chunk.is_trainable and not chunk.pieces:
                chunk.make_pieces()
            chunk.optimizer_state = optimizer.state
            chunk.counters_follow = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        own = {piece.weight: piece for _, piece in self._pieces()}
        for group, weights in zip(optimizer.param_groups, self.groups, strict=True):
            group["params"] = [own[weight].parameter for weight in weights if weight in own]
            group.pop("param_names", None)
        for chunk, piece in self._pieces():
            self._set_state(chunk, piece, HeldState.cut(old_states[piece.weight], piece.weight.shape, _extent(piece)))

    def _check(self) -> None:
        is_split = self.engine.topology.replica.size > 1 or self.store.stage > 0
        if is_split and not is_elementwise(self.optimizer, self.engine.scope.device):
            refuse([
                f"{type(self.optimizer).__name__} is not elementwise: on shards it would take other steps than on "
                "whole weights. Use AdamW or another elementwise optimizer, or zero_stage=0 with no tp or pp."
            ])  # fmt: skip
        self.store.require_room_to_train(has_moments=isinstance(self.optimizer, torch.optim.Adam))

    def _prefer_fused(self) -> None:
        if type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            for group in self.optimizer.param_groups:
                if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                    group["fused"] = True

    def _pieces(self) -> Iterator[tuple[Chunk, Piece]]:
        return ((chunk, piece) for chunk in self.store.chunks for piece in chunk.pieces if piece.weight in self.members)

    def step(self) -> bool:
        """Returns false if an fp16 overflow skipped the update, which all ranks then do."""
        self._check_nothing_changed()
        gradients, device = self.gradients, self.engine.device
        overflowed = gradients.loss_scale is not None and not gradients.norm().isfinite()
        pieces = gradients.pieces(self.members)
        self.store.before_update()
        if not overflowed:
            for _, piece, grad in pieces:
                piece.parameter.grad = grad
            with device.on_host():
                self.optimizer.step()
        for _, piece, _ in pieces:
            piece.parameter.grad = None
        del pieces
        for chunk in self.store.chunks:
            for state, key in chunk.state_tensors():
                device.enter(state[key], chunk.home, Kind.OPTIMIZER)
        self.engine.statistics.sample("optimizer")
        if gradients.loss_scale:
            gradients.loss_scale.update(overflowed)
        gradients.clear()
        self.store.after_update()
        self.engine.finish_step()
        return not overflowed

    def _check_nothing_changed(self) -> None:
        thawed = [w.name for w in self.gradients.weights if w.public.requires_grad and not w.is_trainable]
        if thawed or len(self.optimizer.param_groups) != len(self.groups):
            raise RuntimeError(
                f"{thawed[0] if thawed else 'A parameter group'} became trainable after the model was sharded. "
                "Start with it trainable, and freeze it for the steps in which it should not learn."
            )
        if any(chunk.optimizer_state is not self.optimizer.state for chunk in self.store.chunks if chunk.pieces):
            raise RuntimeError("ColoPlugin steps one optimizer. Put all parameters in one, in several groups.")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {weight.name: tuple(weight.shape) for weight in self.gradients.weights if weight in self.members}

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        held = {}
        for chunk, piece in self._pieces():
            if self.gradients.is_first_holder(chunk, piece.weight):
                state = dict(self.optimizer.state.get(piece.parameter, {}))
                if chunk.master is not None:
                    state[MASTER] = piece.parameter
                held[piece.weight.name] = HeldState.sort(state, piece.parameter.shape, _extent(piece))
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
            "num_updates": self.engine.scope.num_updates,
            "seed": self.engine.seed,
        }
        save_optimizer_state(folder, held, self._shapes(), about | extra, self.engine.topology.world)

    def load(self, folder: Path, stock_name: str) -> dict[str, Any]:
        """Load the plugin's format, or else torch's from `stock_name`. Returns what the index says about the run."""
        with self.engine.topology.world.failing_together(f"loading optimizer state from {folder}"):
            saved = self._open(folder, stock_name)
            for group, options in zip(self.optimizer.param_groups, saved.about["param_groups"], strict=True):
                group.update({
                    key: tuple(value) if isinstance(value, list) else value
                    for key, value in options.items() if key not in _LOCAL_OPTIONS
                })  # fmt: skip
            for chunk, piece in self._pieces():
                self._set_state(chunk, piece, saved.read(piece.weight.name, _extent(piece)))
        about = saved.about
        if about.get("loss_scale") and self.gradients.loss_scale:
            self.gradients.loss_scale = LossScale(**about["loss_scale"])
        self.engine.seed, self.engine.num_forwards = about.get("seed", self.engine.seed), 0
        self.engine.scope.num_updates = about.get("num_updates", 0)
        return about

    def _open(self, folder: Path, stock_name: str) -> SavedState | StockState:
        saved: SavedState | StockState
        if (folder / INDEX_NAME).exists():
            saved = SavedState(folder, self._shapes())
        elif (folder / stock_name).exists():
            saved = StockState(folder / stock_name, [[w.name for w in group] for group in self.groups], self._shapes())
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

    def _set_state(self, chunk: Chunk, piece: Piece, held: HeldState) -> None:
        parameter, device = piece.parameter, self.engine.device
        master = held.elementwise.pop(MASTER, None)
        if master is not None and chunk.master is not None:
            parameter.copy_(master.view(parameter.shape))
        state = {}
        for key, value in held.elementwise.items():
            dtype = parameter.dtype if value.is_floating_point() else value.dtype
            state[key] = device.empty(parameter.numel(), dtype, chunk.home, Kind.OPTIMIZER).view(parameter.shape)
            state[key].copy_(value.reshape(parameter.shape))
        for key, value in held.other.items():
            is_tensor = isinstance(value, torch.Tensor)
            follows = is_tensor and (value.dim() or chunk.counters_follow)
            state[key] = value.to(parameter.device if follows else "cpu", copy=True) if is_tensor else value
        self.optimizer.state.pop(parameter, None)
        if state:
            self.optimizer.state[parameter] = state
