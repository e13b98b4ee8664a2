"""Runs a script's hooks on parameters. Each sees its replica's whole gradient of one microbatch, as under DDP.

A hooked parameter's gradient waits until the microbatch's backward pass has ended. It is then made whole on all the
ranks of the replica, and what the hooks make of it joins the step's gradient. Under ep, an expert's gradient is never
a single replica's, so its hooks see the mean over those that exchange tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from colo_plugin.comm.dims import EXPERT_REPLICAS
from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.flat_shard import FlatShard, whole_shape
from colo_plugin.tensor.share import spread_block
from colo_plugin.tensor.transfer import drop_borrowed, take
from colo_plugin.zero.store import ParamStore


class GradientHooks:
    """A hook may be on some ranks only, as a logger's is. The first rank of a replica that has one decides."""

    def __init__(self, store: ParamStore, mesh: ParallelMesh, hidden_scale: Callable[[], float]) -> None:
        self.hidden_scale = hidden_scale
        self.store = store
        self.mesh = mesh
        self.visible: dict[ManagedParam, torch.Tensor | None] = {}  # `.grad`, while post-accumulate hooks run
        self._hooked: list[ManagedParam] = []
        self._captured: dict[ManagedParam, torch.Tensor] = {}  # this rank's part of this microbatch's
        self._accumulated: dict[ManagedParam, torch.Tensor] = {}  # whole, for post-accumulate hooks

    def begin(self, params: Sequence[ManagedParam]) -> bool:
        """Before each microbatch's backward pass, on every rank. If it returns true, call `deliver` after the pass."""
        # A pipeline changes its schedule for hooks, which its replicas must do alike.
        group = self.mesh.world if self.mesh.pp.size > 1 else self._sharers(of_experts=self.mesh.ep.size > 1)
        flags: Sequence[int] = [bool(param.hooks or param.post_accumulate_hooks) for param in params]
        if not group.any(any(flags), "whether parameters have hooks"):
            return False
        flags = group.all_reduce_max(flags, "which parameters have hooks")
        self._hooked = [param for param, flag in zip(params, flags, strict=True) if flag]
        for param in self._hooked:
            param.capture = partial(self._capture, param)
        return True

    def _sharers(self, of_experts: bool) -> Group:
        """The ranks on which a hook sees the same gradient."""
        return self.mesh.group(*EXPERT_REPLICAS) if of_experts else self.mesh.replica

    def _meet(self, of_experts: bool) -> None:
        """A peer may first have a gradient to evict."""
        if of_experts or self.mesh.cp.size > 1:
            self.store.barrier("ep" if of_experts else "cp", "run the hooks on parameters")

    def _place(self, param: ManagedParam) -> torch.device:
        """Where a whole gradient waits. A layout that keeps none on the device has no room for it there."""
        return torch.device("cpu") if param.spec.is_paged or param.spec.zero_stage >= 2 else param.context.device

    @contextmanager
    def _capture(self, param: ManagedParam) -> Iterator[tuple[torch.Tensor, bool]]:
        buffer = torch.empty(param.local_shape, dtype=param.spec.dtypes.reduced, device=param.context.device)
        yield buffer, True
        with self.store.device.on_host():
            if param in self._captured:
                self._captured[param] += buffer.to(self._place(param))
            else:
                self._captured[param] = buffer.to(self._place(param), copy=param.spec.is_paged)

    def deliver(self) -> None:
        """Inside a backward pass of the engine."""
        self.store.context.run_overlapped()
        hooked, self._hooked = self._hooked, []
        self._deliver_all([param for param in hooked if not param.spec.experts], of_experts=False)
        if experts := [param for param in hooked if param.spec.experts]:
            self._deliver_all(experts, of_experts=True)
        if self.store.context.state.is_last_backward:
            self.add_accumulated()

    def _deliver_all(self, hooked: Sequence[ManagedParam], of_experts: bool) -> None:
        replica = self._sharers(of_experts)
        nearness = replica.size - replica.index  # its maximum names the first rank
        facts = []
        for param in hooked:
            param.capture = None
            facts.append(int(param in self._captured))
            facts += [nearness * bool(hooks) for hooks in (param.hooks, param.post_accumulate_hooks)]
        self._meet(of_experts)
        facts = replica.all_reduce_max(facts, "which hooks to run")
        for index in reversed(range(len(hooked))):  # roughly the order of backward
            has_gradient, first_hook, first_post_hook = facts[3 * index : 3 * index + 3]
            if has_gradient:
                self._meet(of_experts)
                self._deliver(hooked[index], replica, first_hook, first_post_hook)

    @torch.no_grad()
    def _deliver(self, param: ManagedParam, replica: Group, first_hook: int, first_post_hook: int) -> None:
        scale = self.hidden_scale()
        with self.store.device.on_host():
            grad = self._make_whole(param, replica).div_(scale)
            for hook in list(param.hooks.values()):
                grad = _run_hook(param, hook, grad)
            if first_hook:
                replica.broadcast(grad, replica.size - first_hook)
            if param in self._accumulated:
                grad = grad + self._accumulated.pop(param).to(grad.device) / scale
            if first_post_hook:
                if (total := self._run_post_hooks(param, grad, replica, replica.size - first_post_hook)) is not None:
                    self.hold(param, total * scale)
                return
        self._add(param, grad if scale == 1 else grad * scale)

    def _make_whole(self, param: ManagedParam, replica: Group) -> torch.Tensor:
        spec, device = param.spec, param.context.device
        local = self._captured.pop(param, None)
        if local is not None and (spec.split or param.is_partial or self.mesh.tp.index == 0):
            whole = spread_block(local.to(device), param.layout)
        else:
            whole = torch.zeros(spec.shape, dtype=spec.dtypes.reduced, device=device)  # or the first tp rank's counts
        replica.all_reduce(whole).wait()
        # The cp ranks' gradients are averaged, and so are those of ranks with the same experts.
        return whole.div_(self.mesh.peers.size // self.mesh.ep.size if spec.experts else self.mesh.cp.size)

    def _run_post_hooks(
        self, param: ManagedParam, grad: torch.Tensor, replica: Group, source: int
    ) -> torch.Tensor | None:
        self.visible[param] = grad
        try:
            for hook in list(param.post_accumulate_hooks.values()):
                hook(param.public)
        finally:
            result = self.visible.pop(param)
        if replica.any(result is None and replica.index == source, "whether a hook dropped a gradient"):
            return None
        return replica.broadcast(grad if result is None else _checked(param, result), source)

    def _add(self, param: ManagedParam, whole: torch.Tensor) -> None:
        """Shares, partial gradients and tied weights are summed later, so each element is added once."""
        if self.mesh.pp.index != param.spec.pp_stages[0]:
            return
        with self.store.gradient(param) as (buffer, is_garbage), self.store.device.on_host():
            local = whole.to(buffer.device)
            if param.spec.is_split:
                local = take(local, param.layout)
            if param.spec.split:
                local = drop_borrowed(local, param.tp_layout)
            (buffer.zero_() if is_garbage else buffer).add_(local, alpha=1 / self.mesh.tp.size**param.is_partial)

    def hold(self, param: ManagedParam, whole: torch.Tensor) -> None:
        self._accumulated[param] = whole.to(self._place(param))

    def holds(self, param: ManagedParam) -> bool:
        return param in self._accumulated

    def add_accumulated(self) -> None:
        """Adds the gradients that were set aside for hooks to their buffers, before those are reduced."""
        accumulated, self._accumulated = self._accumulated, {}
        for param, grad in accumulated.items():
            self._add(param, grad)

    def drop(self, params: Collection[ManagedParam]) -> None:
        self._accumulated = {param: grad for param, grad in self._accumulated.items() if param not in params}


def _run_hook(param: ManagedParam, hook: Callable[..., Any], grad: torch.Tensor) -> torch.Tensor:
    """It sees the weight's own dtype. What it leaves as it was keeps its precision."""
    shown = grad.to(param.spec.dtypes.stored)
    result = hook(shown)
    result = _checked(param, shown if result is None else result)
    if shown is grad:
        return result
    is_untouched = (grad.to(shown.dtype) == result) & (result != 0)  # a mask's zero beats a value that underflowed
    return torch.where(is_untouched, grad, result)


def _checked(param: ManagedParam, grad: torch.Tensor) -> torch.Tensor:
    if whole_shape(grad) != param.spec.shape:
        raise RuntimeError(
            f"A hook on {param.spec.name} gave a gradient of shape {whole_shape(grad)}. It is given the whole one, "
            f"and must keep its shape of {tuple(param.spec.shape)}."
        )
    whole = grad.whole() if isinstance(grad, FlatShard) else grad
    return whole.to(param.context.device, param.spec.dtypes.reduced).contiguous()
