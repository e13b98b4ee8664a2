"""Points the user's own optimizer at this rank's slices of the weights, or at whole ones, and steps it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from colo_plugin.checkpoint.nested import map_tensors_in
from colo_plugin.comm.group import world_rank
from colo_plugin.config import refuse
from colo_plugin.engine.bnb_optimizers import derives_from_bnb, is_shipped_by_bnb, overrides_of, overriding
from colo_plugin.engine.elementwise import KNOWN_ELEMENTWISE, OnlyElementwise, elementwise_among
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.gradient_views import slice_share
from colo_plugin.engine.host_adam import Update, adam_update, is_plain_adam
from colo_plugin.engine.independence import why_not_independent
from colo_plugin.engine.optimizer_calls import STEP_HOOKS, Counters, parts_of, standing_in
from colo_plugin.engine.optimizer_state import PARTIAL, Binding, StateByParameter, add_state_dict_hooks
from colo_plugin.engine.whole_step import WholeStep
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.zero.param_slice import ParamSlice

logger = logging.getLogger("colo_plugin")
StandIns = Mapping[torch.Tensor, torch.Tensor]  # by parameter


class ShardedOptimizer:
    """Steps the user's optimizer with this rank's slices in place of its parameters.

    Between steps, its groups hold the model's own parameters, and its state is a view of the slices' state. Every rank
    steps a slice of every parameter, if only an empty one, so all have the same kinds of state and the same counts.
    On split or offloaded weights, that takes an elementwise update. Any other parameter is left to `WholeStep`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self.optimizer = optimizer
        self.engine = engine
        self.store = engine.store
        self.gradients = engine.gradients
        self.state = StateByParameter(self.store)
        self.members: set[ManagedParam] = set()
        self.has_warned = False
        self.whole = WholeStep(self.state, engine.mesh, self.is_split)
        self._shares_state: bool | None = None  # with the optimizers that it wraps
        if isinstance(optimizer, torch.optim.Adam):
            self.store.require_room_for_moments()
        if not isinstance(optimizer.state, StateByParameter):
            add_state_dict_hooks(optimizer)
        self.follow_script()
        if self.is_split:  # these are whole anyway, but the Trainer's layerwise optimizers hide behind such a one
            self._needing_whole(self.gradients.sort(self.parameters())[1])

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
            new = [param for param in dict.fromkeys(params) if param in members and param.public not in state.bindings]
            whole = self._needing_whole([param.public for param in new])
            self.members = members
            self.store.attach_optimizer(state.held, members)
            state.bindings.update({param.public: self._bind(param) for param in new})
            self.whole.add([param for param in new if param.public in whole])
            if whole and self.is_split:
                state.partial_label = f"rank {world_rank()} of {self.engine.mesh.dims}"
        self._check_partial_state()
        self._take_state()

    def _needing_whole(self, parameters: list[torch.Tensor]) -> set[torch.Tensor]:
        """Those that cannot be stepped in place. It refuses an optimizer that owners cannot serve either."""
        optimizer = self.optimizer
        if not (self.is_split or self.store.offloads):
            return set()
        if is_shipped_by_bnb(type(optimizer)):  # blockwise, and on a GPU its kernels are its own
            return set(parameters)
        # Only their owners have the state of these, so the ranks could disagree if they tried them again.
        settled = optimizer.state.owned if isinstance(optimizer.state, StateByParameter) else {}
        unknown = [parameter for parameter in parameters if parameter not in settled]
        elementwise = elementwise_among(optimizer, unknown)
        if len(elementwise) < len(unknown) and (reason := self._why_not_whole(unknown)):
            if not self.is_split:
                return set()
            refuse([
                f"{type(optimizer).__name__} is not elementwise, and cannot be given whole weights a few at a time: "
                f"{reason}. Use zero_stage=0 with no tp, pp or ep, or an optimizer that updates each parameter by "
                "itself, such as AdamW, Muon or Adafactor."
            ])  # fmt: skip
        return set(parameters) - elementwise

    def _why_not_whole(self, parameters: list[torch.Tensor]) -> str | None:
        if callable(getattr(self.optimizer, "eval", None)):
            return "its eval() may move the weights by state that only their owners have"
        return why_not_independent(self.optimizer, parameters, self.engine.context.device)

    def _check_partial_state(self) -> None:
        label = self.optimizer.param_groups[0].pop(PARTIAL, None)
        if label and self.whole.world.any(label != self.state.partial_label, "whose optimizer state was loaded"):
            refuse([
                f"Each rank's state_dict() of this {type(self.optimizer).__name__} holds only the state that it owns, "
                "and one was loaded on another rank or layout. Use save_state() and load_state()."
            ])  # fmt: skip

    def _take_state(self) -> None:
        """Move state that is not yet in `self.state` there, the wrapped optimizers' too, so that it is saved."""
        optimizer, state = self.optimizer, self.state
        outer, *inner = parts_of(optimizer)
        if any(part.state is not state for part in inner) and not self._can_share_state():
            if self.is_split:
                refuse([
                    f"{type(optimizer).__name__} wraps other optimizers, whose state cannot be sharded and saved with "
                    "its own. Use the inner optimizer itself, or zero_stage=0 with no tp, pp or ep."
                ])  # fmt: skip
            inner = []
        replaced = [part for part in (outer, *inner) if part.state is not state]
        given = {id(part.state): part.state for part in replaced}
        if outer in replaced:
            state.held.clear()
        for part in replaced:
            part.state = state  # type: ignore[assignment]
        for old in given.values():
            owned = old.owned if isinstance(old, StateByParameter) and old.partial_label else {}
            entries = {parameter: each for parameter, each in old.items() if parameter not in owned}
            for parameter in list(entries):
                state[parameter] = entries.pop(parameter)
            for parameter, each in owned.items():  # the new layout has other owners
                mine = old.get(parameter, {}) if each.writer == world_rank() else {}
                mine = map_tensors_in(mine, lambda tensor: tensor.detach().cpu())  # a copy of paged memory is not paged
                state[parameter] = self.engine.mesh.world.broadcast_object(mine, "the optimizer's state", each.writer)

    def _can_share_state(self) -> bool:
        """Whether it only passes each parameter on to one of the optimizers inside it."""
        if self._shares_state is None:
            parameters = [param.public for param in self.gradients.params if param in self.members]
            self._shares_state = bool(self.state.owned) or not why_not_independent(
                self.optimizer, parameters, self.engine.context.device
            )
        return self._shares_state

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

    def _slice_stand_ins(self) -> StandIns:
        state = self.state
        learning = (each for each in self.parameters() if each in state.bindings or not self.gradients.find(each))
        return {parameter: state.key_of(parameter) for parameter in learning if parameter not in state.owned}

    def _update(self, slices: list[ParamSlice], grads: dict[ManagedParam, torch.Tensor]) -> None:
        optimizer = self.optimizer
        overrides = [(part, overrides_of(part)) for part in parts_of(optimizer) if derives_from_bnb(part)]
        counters = Counters(optimizer) if self.state.owned else None

        def call(stand_ins: StandIns) -> None:
            if counters:
                counters.rewind()
            with standing_in(optimizer, stand_ins, self.state.held), ExitStack() as stack:
                for part, settings in overrides:
                    stack.enter_context(overriding(part, settings, stand_ins))
                optimizer.step()

        for each in slices:
            each.stepped.grad = grads.pop(each.param) if each.stop else each.stepped.detach()
        stand_ins = self._slice_stand_ins()
        owns_some = any(owned.is_mine and owned.slice.param in self.members for owned in self.state.owned.values())
        if stand_ins or not owns_some:  # a rank with nothing to step still counts the step
            with self._watching(stand_ins):
                call(stand_ins)
        self.whole.step(self.members, self.gradients.touched or (), grads, call)

    @contextmanager
    def _watching(self, stand_ins: StandIns) -> Iterator[None]:
        """An optimizer that is not one of torch's may turn to other operations later, or assign to `.data`."""
        if type(self.optimizer) in KNOWN_ELEMENTWISE:
            yield
            return
        places = {each: each.detach() for parameter, each in stand_ins.items() if parameter in self.state.bindings}
        are_all_shards = self.is_split and 0 < len(places) == len(stand_ins)
        with OnlyElementwise(self.optimizer).watching() if are_all_shards else nullcontext():
            yield
        for stand_in, place in places.items():
            if stand_in.data_ptr() != place.data_ptr():
                stand_in.data = place.copy_(stand_in)

    def switch_mode(self, method: Callable[[], Any]) -> Any:
        """Run a schedule-free optimizer's `train` or `eval`, which moves the weights by its float32 state.

        Half-precision weights could not follow exactly, so their master weights are moved. Every rank calls it.
        """
        is_inside_a_call = self.optimizer.state is self.state.held
        if is_inside_a_call or self.store.weights.lent or not any(param.spec.dtypes.master for param in self.members):
            return method()
        self.follow_script()
        device = self.engine.device
        with device.on_host():
            device.synchronize()
            self.store.weights.take_edits()
        recorder = OnlyElementwise(self.optimizer, is_strict=self.is_split)
        stand_ins = self._slice_stand_ins()
        with device.stepping(), standing_in(self.optimizer, stand_ins, self.state.held), recorder.watching():
            result = method()
        if recorder.operations:  # the Trainer calls `train` before every microbatch
            with device.on_host():
                self.store.publish_slices()
        return result

    def _prefer_fused(self) -> None:
        if type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            for group in self.optimizer.param_groups:
                if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                    group["fused"] = True

    def step(self) -> bool:
        """Returns false if an fp16 overflow skipped the update, which all ranks then do."""
        self._run_hooks(STEP_HOOKS[0])
        self._before_step()
        gradients, device = self.gradients, self.engine.device
        overflowed = gradients.loss_scale is not None and not gradients.norm(self.members).isfinite()
        grads = {param_slice.param: grad for param_slice, grad in gradients.shards(self.members)}
        sliced = (each for each in self.slices() if each.param.public not in self.state.owned)
        slices = [each for each in sliced if each.param in (gradients.touched or ())]
        with device.on_host():
            self.store.before_update(self.whole.working_bytes)
        postponed = {} if overflowed else self._postpone(slices, grads)
        if not overflowed:
            with device.stepping():
                self._update([each for each in slices if each.param not in postponed], grads)
        for each in slices:
            each.stepped.grad = None
        del grads
        if gradients.loss_scale:
            gradients.loss_scale.update(overflowed)
        self._after_step(postponed)
        if not overflowed:
            self._run_hooks(STEP_HOOKS[1])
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
        calls_it_once = self.state.owned or type(self.optimizer) in KNOWN_ELEMENTWISE
        return not (self.is_split or self.gradients.loss_scale or calls_it_once)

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
