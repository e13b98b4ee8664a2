"""Sequence parallelism: between a layer's blocks, each rank holds only its share of the tokens.

A forward with no graph keeps whole sequences, which generation needs.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.collectives import Gather, Scatter, move
from colo_plugin.ops.patches import Patches
from colo_plugin.ops.randomness import Detour
from colo_plugin.ops.scope import Scope
from colo_plugin.ops.weight import weights_within
from colo_plugin.tensor.layout import Layout, Partial, ProcessMesh, Shard
from colo_plugin.tensor_parallel.region import Forward, LinearRegion, Mode, Region

Change = Callable[[torch.Tensor], torch.Tensor]


def _change_input(change: Change, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def _change_output(change: Change, output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


class _Exchange(torch.autograd.Function):
    """An all-gather whose backward is a reduce-scatter, or the other way round."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, split: Layout, gathers: bool, scope: Scope) -> torch.Tensor:
        gather, scatter = (split, split.replicated()), (Layout(split.shape, split.mesh, (Partial(),)), split)
        ctx.route, ctx.scope = scatter if gathers else gather, scope
        return move(x, *(gather if gathers else scatter), scope)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.scope.run_overlapped()
        source, target = ctx.route
        return move(grad, source, target, ctx.scope), None, None, None


class SequenceParallel:
    def __init__(self, runs: list[list[nn.Module]], regions: list[Region], scope: Scope, patches: Patches) -> None:
        """`runs` are the stretches of consecutive layers that this rank holds."""
        self.scope, self.mesh, self.detour = scope, ProcessMesh(scope.tp.ranks, ["tp"]), Detour(scope.device)
        fusable = {r.module: r for r in regions if isinstance(r, LinearRegion) and r.mode == Mode.FROM_INPUTS}
        for layers in runs:
            patches.wrap(layers[0], "forward", partial(self._around, self._scatter, None))
            patches.wrap(layers[-1], "forward", partial(self._around, None, self._gather))
            for layer in layers:
                self._split_layer(layer, fusable, patches)

    def _split_layer(self, layer: nn.Module, fusable: dict[nn.Module, LinearRegion], patches: Patches) -> None:
        on_whole_sequence = []
        for child in layer.children():
            if child in fusable:
                patches.wrap(child, "forward", partial(self._around, self._gather_for_columns, None))
                patches.wrap(fusable[child], "leave", partial(self._sum_and_scatter, fusable[child]))
            elif isinstance(child, nn.Dropout):
                patches.wrap(child, "forward", self._drop_differently)
            elif weights_within(child) and not re.search("Norm", type(child).__name__):
                patches.wrap(child, "forward", partial(self._around, self._gather, self._scatter))
                on_whole_sequence += weights_within(child)
        for weight in weights_within(layer):
            if weight.split is None and weight not in on_whole_sequence:
                patches.set(weight, "is_partial", True)

    def _around(self, before: Change | None, after: Change | None, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if not self.scope.has_graph:
            return forward(*args, **kwargs)
        if before:
            args, kwargs = _change_input(before, args, kwargs)
        output = forward(*args, **kwargs)
        return _change_output(after, output) if after else output

    def _layout(self, x: torch.Tensor, is_whole: bool) -> Layout:
        length, tp = x.shape[1], self.scope.tp
        if not is_whole:  # asked each time, since a layer may be recomputed long after other microbatches ran
            length = sum(tp.largest([length * (index == tp.index) for index in range(tp.size)], "the sequence length"))
        return Layout((len(x), length, *x.shape[2:]), self.mesh, (Shard(1),))

    def _scatter(self, x: torch.Tensor) -> torch.Tensor:
        return Scatter.apply(x, self._layout(x, is_whole=True), self.scope)

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        return Gather.apply(x, self._layout(x, is_whole=False), self.scope)

    def _gather_for_columns(self, x: torch.Tensor) -> torch.Tensor:
        layout = self._layout(x, is_whole=False)
        whole = _Exchange.apply(x, layout, True, self.scope)
        whole.colo_compact = (x.detach(), lambda share: move(share, layout, layout.replicated(), self.scope))
        return whole

    def _sum_and_scatter(self, region: LinearRegion, leave: Change, x: torch.Tensor) -> torch.Tensor:
        if not self.scope.has_graph:
            return leave(x)
        if region.detour:  # a dropout after the row now sees a shard too
            region.detour.branch(self.scope.tp.index)
        return _Exchange.apply(x, self._layout(x, is_whole=True), False, self.scope)

    def _drop_differently(self, forward: Forward, x: torch.Tensor) -> torch.Tensor:
        if self.scope.has_graph:
            self.detour.branch(self.scope.tp.index)
        try:
            return forward(x)
        finally:
            self.detour.end()
