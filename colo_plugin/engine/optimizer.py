"""Points the user's own optimizer at this rank's slices of the weights, and steps it."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.config import refuse
from colo_plugin.engine.elementwise import KNOWN_ELEMENTWISE, is_elementwise
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.gradient_views import slice_share
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.optimizer_state import Binding, StateByParameter, add_state_dict_hooks
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.layout import whole_block
from colo_plugin.zero.param_slice import ParamSlice

logger = logging.getLogger("colo_plugin")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# These say how to compute, not what, so a checkpoint does not set them.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# A stock checkpoint does not name its optimizer, but these options tell the families apart.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "beta1", "beta2_decay"}


def _extent(param_slice: ParamSlice) -> Extent:
    return Extent(param_slice.param.layout.block(world_rank()), param_slice.start, param_slice.stop)


def _whole_extent(parameter: torch.Tensor) -> Extent:
    return Extent(whole_block(parameter.shape), 0, parameter.numel())


class ShardedOptimizer:
    """Steps the user's optimizer with this rank's slices in place of its parameters.

    Between steps, its groups hold the model's own parameters, and its state is a view of the slices' state. Every rank
    steps a slice of every parameter, if only an empty one, so all have the same kinds of state and the same counts.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self.optimizer = optimizer
        self.engine = engine
        self.store = engine.store
        self.gradients = engine.gradients
        self.state = StateByParameter(self.store)
        self.members: set[ManagedParam] = set()
        self.has_warned = False
        self._check()
        if not isinstance(optimizer.state, StateByParameter):
            add_state_dict_hooks(optimizer)
        self._follow_script()

    @property
    def is_split(self) -> bool:
        return self.engine.mesh.replica.size > 1 or self.store.zero_stage > 0

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _follow_script(self) -> None:
        """It may have added a group, thawed a parameter, or replaced the state, as `load_state_dict` does."""
        optimizer, state = self.optimizer, self.state
        self._prefer_fused()
        state.held.counters_follow = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        params, _ = self.gradients.sort(self._parameters())
        for param in params:
            param.follow_requires_grad()
        members = {param for param in params if param.spec.is_trainable}
        if members != self.members:
            self.members = members
            self.store.attach_optimizer(state.held, members)
            for param in params:
                if param in members and param.public not in state.bindings:
                    state.bindings[param.public] = self._bind(param)
        if optimizer.state is not state:
            given, optimizer.state = dict(optimizer.state), state  # type: ignore[assignment]
            state.held.clear()
            for parameter in list(given):
                state[parameter] = given.pop(parameter)

    def _bind(self, param: ManagedParam) -> Binding:
        param_slice = self.store.slice_of(param)
        if param_slice is None:
            nothing = torch.empty(0, dtype=param.spec.dtypes.reduced, device=self.engine.context.device)
            param_slice = ParamSlice(param, 0, 0, slice(0, 0), nothing)
        return Binding(param_slice, slice_share(param, param_slice, self.engine.mesh))

    def _slices(self) -> list[ParamSlice]:
        return [binding.slice for binding in self.state.bindings.values() if binding.slice.param in self.members]

    @contextmanager
    def _on_slices(self) -> Iterator[None]:
        optimizer, state = self.optimizer, self.state
        groups = [(group, group["params"]) for group in optimizer.param_groups]
        for group, parameters in groups:
            learning = (each for each in parameters if each in state.bindings or not self.gradients.find(each))
            group["params"] = [state.key_of(parameter) for parameter in learning]
        optimizer.state = state.held
        try:
            with Patches() as patches:
                for name in _STEP_HOOKS:  # `step` runs them on the model's own parameters
                    patches.set(optimizer, name, {})
                yield
        finally:
            optimizer.state = state  # type: ignore[assignment]
            for group, parameters in groups:
                group["params"] = parameters

    def _check(self) -> None:
        if self.is_split and not is_elementwise(self.optimizer, self.engine.context.device):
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
        self._run_hooks(_STEP_HOOKS[0])
        self._before_step()
        gradients, device = self.gradients, self.engine.device
        overflowed = gradients.loss_scale is not None and not gradients.norm(self.members).isfinite()
        grads = {param_slice.param: grad for param_slice, grad in gradients.shards(self.members)}
        slices = [each for each in self._slices() if each.param in (gradients.touched or ())]
        with device.on_host():
            self.store.before_update()
        if not overflowed:
            for each in slices:
                each.stepped.grad = grads.pop(each.param) if each.stop else each.stepped.detach()
            with device.stepping(), self._on_slices():
                self.optimizer.step()
        for each in slices:
            each.stepped.grad = None
        del grads
        if gradients.loss_scale:
            gradients.loss_scale.update(overflowed)
        self._after_step()
        if not overflowed:
            self._run_hooks(_STEP_HOOKS[1])
        return not overflowed

    def _run_hooks(self, name: str) -> None:
        for hook in list(getattr(self.optimizer, name).values()):
            hook(self.optimizer, (self.optimizer,), {})

    @property
    def may_repeat_closure(self) -> bool:
        """As L-BFGS does. An elementwise optimizer calls it once, before its step."""
        return not (self.is_split or self.gradients.loss_scale or type(self.optimizer) in KNOWN_ELEMENTWISE)

    def step_with_closure(self, closure: Callable[[], Any]) -> Any:
        """For whole weights. The optimizer may call it many times, so it works on the model's own parameters."""
        self._before_step()
        loss = self.optimizer.step(closure)
        self.gradients.finish()
        with self.engine.device.on_host():
            self.store.before_update()
        self._after_step()
        return loss

    def _before_step(self) -> None:
        if self.store.lent:
            raise RuntimeError("The optimizer cannot step inside gathered(). End the block first.")
        self._follow_script()
        copy_of = functools.cache(lambda param: param.local().clone() if param in self.members else param.local())
        for param in self.gradients.params:
            while param.late_readers:
                param.late_readers.pop().keep_weights(copy_of)
        if not self.has_warned and self.members & self.gradients.never_zeroed and self.engine.mesh.world.index == 0:
            self.has_warned = True
            logger.warning(
                "[colo] zero_grad() was not called since the last step. The plugin starts each step's gradient from "
                "zero, where torch would add to the old one."
            )

    def _after_step(self) -> None:
        self.store.count_optimizer_state()
        self.engine.statistics.sample("optimizer")
        self.gradients.stepped |= self.members
        self.gradients.never_zeroed |= self.members
        with self.engine.device.on_host():
            self.store.after_update()
        self.engine.finish_step()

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
        named = zip(itertools.chain(*self._names()), self._parameters(), strict=True)
        return {name: parameter for name, parameter in named if not self.gradients.find(parameter)}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        ours = {param.spec.name: tuple(param.spec.shape) for param in self.gradients.params if param in self.members}
        return ours | {name: tuple(parameter.shape) for name, parameter in self._others().items()}

    def save(self, folder: Path, extra: dict[str, Any], group: Group | None = None) -> None:
        """Every rank of `group` calls it: the world, or one rank that holds all of the state."""
        self._follow_script()
        with self.engine.device.on_host():
            self.store.take_edits()
        held = {}
        for param_slice in self._slices():
            param = param_slice.param
            if param_slice.stop and self.gradients.is_owner(param):
                state = dict(self.state.held.get(param_slice.stepped, {}))
                if param.spec.dtypes.master:
                    state[MASTER] = param_slice.stepped
                held[param.spec.name] = HeldState.sort(state, param_slice.stepped.shape, _extent(param_slice))
        for name, other in self._others().items() if self.engine.mesh.world.index == 0 else ():
            held[name] = HeldState.sort(self.state.get(other, {}), other.shape, _whole_extent(other))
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
            save_optimizer_state(folder, held, self._shapes(), about | extra, group or self.engine.mesh.world)

    def load(self, folder: Path, stock_name: str) -> dict[str, Any]:
        """Load the plugin's format, or else torch's from `stock_name`. Returns what the index says about the run."""
        with self.engine.mesh.world.failing_together(f"loading optimizer state from {folder}"):
            self._follow_script()
            saved = self._open(folder, stock_name)
            for group, options in zip(self.optimizer.param_groups, saved.about["param_groups"], strict=True):
                group.update({
                    key: tuple(value) if isinstance(value, list) else value
                    for key, value in options.items() if key not in _LOCAL_OPTIONS
                })  # fmt: skip
            for param_slice in self._slices():
                self._set_state(param_slice, saved.read(param_slice.param.spec.name, _extent(param_slice)))
            for name, other in self._others().items():
                held = saved.read(name, _whole_extent(other))
                state = {key: value.to(other, copy=True).view(other.shape) for key, value in held.elementwise.items()}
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
        for param in self.gradients.sort(self._parameters())[0] if isinstance(saved, dict) else ():
            if param.spec.name in saved and not param.spec.is_trainable:  # type: ignore[operator]
                param.thaw()
        self._follow_script()

    def _copy_of_others(self, held: HeldState, stepped: torch.Tensor) -> dict[str, Any]:
        return {key: self.state.keep_other(stepped, copy.deepcopy(value)) for key, value in held.other.items()}

    def _set_state(self, param_slice: ParamSlice, held: HeldState) -> None:
        stepped = param_slice.stepped
        master = held.elementwise.pop(MASTER, None)
        if master is not None and param_slice.param.spec.dtypes.master:
            stepped.copy_(master.view(stepped.shape))
        state = {key: self.state.keep(param_slice, value) for key, value in held.elementwise.items()}
        state |= self._copy_of_others(held, stepped)
        self.state.held.pop(stepped, None)
        if state:
            self.state.held[stepped] = state
