"""Points the user's own optimizer at this rank's slices of the weights, and steps it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from colo_plugin.config import refuse
from colo_plugin.engine.elementwise import KNOWN_ELEMENTWISE, is_elementwise
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.gradient_views import slice_share
from colo_plugin.engine.host_adam import Update, adam_update, is_plain_adam
from colo_plugin.engine.optimizer_state import Binding, StateByParameter, add_state_dict_hooks
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.zero.param_slice import ParamSlice

logger = logging.getLogger("colo_plugin")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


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
        self.follow_script()

    @property
    def is_split(self) -> bool:
        return self.engine.mesh.dims.splits_weights or self.store.zero_stage > 0

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def follow_script(self) -> None:
        """It may have added a group, thawed a parameter, or replaced the state, as `load_state_dict` does."""
        optimizer, state = self.optimizer, self.state
        self.engine.device.finish_background()
        self._prefer_fused()
        state.held.counters_follow = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        params, _ = self.gradients.sort(self.parameters())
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
            # A fused optimizer sorts its tensors by device, so an empty one need not take a place in the GPU's kernels.
            is_fused = all(group.get("fused") and not group.get("capturable") for group in self.optimizer.param_groups)
            device = "cpu" if is_fused else self.engine.context.device
            nothing = torch.empty(0, dtype=param.spec.dtypes.reduced, device=device)
            param_slice = ParamSlice(param, 0, 0, slice(0, 0), nothing)
        return Binding(param_slice, slice_share(param, param_slice, self.engine.mesh))

    def slices(self) -> list[ParamSlice]:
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
                "whole weights. Use AdamW or another elementwise optimizer, or zero_stage=0 with no tp, pp or ep."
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
        slices = [each for each in self.slices() if each.param in (gradients.touched or ())]
        with device.on_host():
            self.store.before_update()
        postponed = {} if overflowed else self._postpone(slices, grads)
        if not overflowed:
            for each in (each for each in slices if each.param not in postponed):
                each.stepped.grad = grads.pop(each.param) if each.stop else each.stepped.detach()
            with device.stepping(), self._on_slices():
                self.optimizer.step()
        for each in slices:
            each.stepped.grad = None
        del grads
        if gradients.loss_scale:
            gradients.loss_scale.update(overflowed)
        self._after_step(postponed)
        if not overflowed:
            self._run_hooks(_STEP_HOOKS[1])
        return not overflowed

    def _postpone(
        self, slices: list[ParamSlice], grads: dict[ManagedParam, torch.Tensor]
    ) -> dict[ManagedParam, Update]:
        """The steps that the host can take while the next forward pass begins. The script must hold no view of them."""
        held = self.state.held
        if not self.store.offloads or held.is_exposed or not is_plain_adam(self.optimizer):
            return {}
        group_of = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        updates = {}
        for each in slices:
            param = each.param
            is_private = param not in self.gradients.lent and param not in self.gradients.assigned
            if each.stop and is_private and param.public in group_of and self.store.can_step_in_background(param):
                state = held.get(each.stepped, {})
                if update := adam_update(each.stepped, grads[param], group_of[param.public], state):
                    updates[param] = update
        return updates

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
        self._after_step({})
        return loss

    def _before_step(self) -> None:
        if self.store.weights.lent:
            raise RuntimeError("The optimizer cannot step inside gathered(). End the block first.")
        self.follow_script()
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

    def _after_step(self, postponed: dict[ManagedParam, Update]) -> None:
        self.store.count_optimizer_state()
        self.engine.statistics.sample("optimizer")
        self.gradients.stepped |= self.members
        self.gradients.never_zeroed |= self.members
        with self.engine.device.on_host():
            self.store.after_update(postponed)
        self.engine.finish_step()
