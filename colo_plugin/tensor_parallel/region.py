"""Runs split layers.

A region starts out gathered: each column gathers its output and the row splits its input, so the module's own code
sees whole tensors, and any architecture is exact. Once a probe has shown it safe, the region turns local.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.ops.collectives import Enter, Gather, Scatter, Sum, last_dim_layout
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.ops.patches import Patches
from colo_plugin.ops.randomness import Detour
from colo_plugin.ops.scope import Scope
from colo_plugin.ops.weight import weights_of
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS, localize, own_heads_of
from colo_plugin.tensor_parallel.plan import Projection, RegionPlan

Forward = Callable[..., Any]
Linears = Mapping[nn.Module, LocalLinear]


class Mode(Enum):
    GATHERED = "gathered"
    FROM_INPUTS = "local from the module's inputs"
    FROM_COLUMNS = "local from the columns' inputs"  # for a module that also uses its input whole, as a residual


def first_tensor(tree: Any) -> torch.Tensor:
    return next(leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def has_dropout(module: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and (name == "p" or "drop" in name)
        for member in module.modules()
        for name, value in vars(member).items()
    )


class SplitLinear:
    """A projection with its own collectives."""

    def __init__(self, projection: Projection, linears: Linears) -> None:
        self.projection, self.base = projection, linears[projection.base]
        self.scope = self.base.weight.scope
        assert self.base.weight.split is not None
        self.width = self.base.weight.shape[self.base.weight.split.dim]  # whole, unlike the module's weight by now
        for module in (projection.base, *projection.adapter_inputs, *projection.adapter_outputs):
            linears[module].can_overlap = True
            for weight in weights_of(module).values():
                weight.is_partial = weight.split is None
        if projection.is_row:
            for module in (projection.base, *projection.adapter_outputs):
                linears[module].adds_bias = self.scope.tp.index == 0

    def layout(self, x: torch.Tensor) -> Any:
        assert self.base.weight.split is not None
        return last_dim_layout(x, self.width, self.base.weight.split, self.scope)

    def gathered(self, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.projection.is_row:
            return Sum.apply(forward(Scatter.apply(x, self.layout(x), self.scope), *args, **kwargs), self.scope)
        return Gather.apply(forward(Enter.apply(x, self.scope), *args, **kwargs), self.layout(x), self.scope)


class Region:
    modes: tuple[Mode, ...] = (Mode.FROM_INPUTS,)

    def __init__(self, module: nn.Module, scope: Scope, patches: Patches) -> None:
        self.module, self.scope, self.mode = module, scope, Mode.GATHERED
        self.local_patches = Patches()
        self.was_probed = False  # text alone does not reach a vision tower or cross-attention
        self.on_next_call: Callable[[Forward, dict[str, Any]], None] | None = None
        parameters = inspect.signature(module.forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        patches.wrap(module, "forward", self._forward)
        patches.undoers.append(self.local_patches.undo)

    def set_mode(self, mode: Mode) -> None:
        self.local_patches.undo()
        self.mode = mode
        if mode != Mode.GATHERED:
            self.localize()

    def localize(self) -> None:
        raise NotImplementedError

    def _forward(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        names = [*self.positional, *(f"argument{index}" for index in range(len(args)))][: len(args)]

        def call(arguments: dict[str, Any]) -> Any:
            named = dict(arguments)
            return forward(*[named.pop(name) for name in names], **named)

        arguments = dict(zip(names, args, strict=True)) | kwargs
        if trial := self.on_next_call:
            self.on_next_call, self.was_probed = None, True
            trial(call, arguments)
        return self.run(call, arguments)

    def run(self, call: Forward, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def enter(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.enter, value))
        is_outside = isinstance(value, torch.Tensor) and value.requires_grad and not hasattr(value, "colo_compact")
        return Enter.apply(value, self.scope) if is_outside else value


class ExpertsRegion(Region):
    def localize(self) -> None:
        for name, weight in weights_of(self.module).items():
            if weight.split:
                self.local_patches.set(weight, "reader", weight.read_local)
            elif name == "down_proj_bias":
                self.local_patches.set(weight, "reader", lambda w=weight: w.read_local() * (self.scope.tp.index == 0))

    def run(self, call: Forward, arguments: dict[str, Any]) -> Any:
        if self.mode == Mode.GATHERED:
            return call(arguments)
        return Sum.apply(call({name: self.enter(value) for name, value in arguments.items()}).clone(), self.scope)


class LinearRegion(Region):
    """Attention, or an MLP."""

    modes = (Mode.FROM_INPUTS, Mode.FROM_COLUMNS)

    def __init__(self, plan: RegionPlan, linears: Linears, patches: Patches) -> None:
        self.row = SplitLinear(plan.row, linears)
        super().__init__(plan.module, self.row.scope, patches)
        self.share = plan.heads[self.scope.tp.index] if plan.heads else None
        self.detour = Detour(self.scope.device) if has_dropout(plan.module) else None
        self.entered: dict[torch.Tensor, torch.Tensor] = {}  # so that q, k and v share one reduction
        self.on_row_input: Callable[[torch.Tensor], None] | None = None
        self.leave: Callable[[torch.Tensor], torch.Tensor] = lambda x: Sum.apply(x, self.scope)
        for column in plan.columns:
            patches.wrap(column.module, "forward", partial(self._column, SplitLinear(column, linears)))
        patches.wrap(plan.row.module, "forward", self._row)

    def localize(self) -> None:
        if self.share:
            localize(self.module, self.share, self.row.width, self.local_patches)

    def run(self, call: Forward, arguments: dict[str, Any]) -> Any:
        if self.mode == Mode.GATHERED:
            return call(arguments)
        try:
            return call({name: self._local_argument(name, arguments) for name in arguments})
        finally:
            self.entered.clear()
            if self.detour:
                self.detour.end()

    def _local_argument(self, name: str, arguments: dict[str, Any]) -> Any:
        value = arguments[name]
        if self.share and name in PER_HEAD_ARGUMENTS and isinstance(value, torch.Tensor):
            batch_size = len(first_tensor(arguments))
            is_whole = own_heads_of(name, value, self.share, batch_size) is not value
            return own_heads_of(name, self.enter(value), self.share, batch_size) if is_whole else value
        return self.enter(value) if self.mode == Mode.FROM_INPUTS else value

    def _column(self, column: SplitLinear, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.mode == Mode.GATHERED:
            return column.gathered(forward, x, *args, **kwargs)
        if self.mode == Mode.FROM_COLUMNS:
            x = self.entered[x] if x in self.entered else self.entered.setdefault(x, self.enter(x))
        # Dropout must draw alike on the replicated input, and differently on the shards that follow.
        if self.detour:
            self.detour.end()
        output = forward(x, *args, **kwargs)
        if self.detour and self.module.training:
            self.detour.branch(self.scope.tp.index)
        return output

    def _row(self, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.on_row_input:
            self.on_row_input(x)
        if self.mode == Mode.GATHERED:
            return self.row.gathered(forward, x, *args, **kwargs)
        output = forward(x, *args, **kwargs)
        if self.detour:
            self.detour.end()
        return self.leave(output)
