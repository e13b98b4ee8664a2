"""Sequence parallelism: between a layer's blocks, each rank holds only its share of the tokens.

A forward with no graph keeps whole sequences, which generation needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.mappings import (
    GatherFromTPRegion,
    ScatterToTPRegion,
    gather_from_sequence_region,
    sequence_layout,
)
from colo_plugin.params.module_view import params_within
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor.layout import TensorLayout
from colo_plugin.tensor_parallel.region import LinearRegion, Mode, Region, never

Change = Callable[[torch.Tensor], torch.Tensor]
Runs = Sequence[Sequence[nn.Module]]  # stretches of layers, in which each hands its output straight to the next


def change_input(change: Change, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def change_output(change: Change, output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


class SequenceParallel:
    """Scatters the tokens at the start of each run of layers, and gathers them for every block that mixes them."""

    def __init__(self, regions: Sequence[Region], context: PassContext) -> None:
        self.context = context
        self.rng = RngFork(context.device)
        self.fusable = {r.module: r for r in regions if isinstance(r, LinearRegion) and r.mode == Mode.FROM_INPUTS}
        self.mixers: list[nn.Module] = []  # the blocks that get whole sequences
        self.shows_shards: list[nn.Module] = []  # to a hook
        self.partial: list[ManagedParam] = []  # for no other reason than that the tokens are split
        self.is_open: Callable[[], bool] = never

    def is_splitting(self) -> bool:
        return self.context.state.has_graph and not self.is_open()

    def install(self, runs: Runs, patches: Patches) -> None:
        for layers in runs:
            self._wrap(layers[0], self._scatter, None, patches)
            self._wrap(layers[-1], None, self._gather, patches)
            for layer in layers:
                self._split_layer(layer, patches)

    def _split_layer(self, layer: nn.Module, patches: Patches) -> None:
        on_whole_sequence: list[ManagedParam] = []
        sees_whole: set[nn.Module] = set()
        for child in layer.children():
            if child in self.fusable:
                self._wrap(child, self._gather_for_columns, None, patches)
                patches.set(self.fusable[child], "scatters_sequence", self.is_splitting)
                self.mixers.append(child)
            elif isinstance(child, nn.Dropout):
                wrap_forward(child, Slot.SEQUENCE_PARALLEL, self._drop_differently, patches)
            elif params_within(child) and "Norm" not in type(child).__name__:
                self._wrap(child, self._gather, self._scatter, patches)
                on_whole_sequence += params_within(child)
                sees_whole.update(list(child.modules())[1:])
                self.mixers.append(child)
        self.shows_shards += [module for module in layer.modules() if module not in sees_whole]
        for param in params_within(layer):
            if param.spec.split is None and param not in on_whole_sequence and not param.is_partial:
                patches.set(param, "is_partial", True)
                self.partial.append(param)

    def _wrap(self, module: nn.Module, before: Change | None, after: Change | None, patches: Patches) -> None:
        wrap_forward(module, Slot.SEQUENCE_PARALLEL, partial(self._around, before, after), patches)

    def _around(
        self, before: Change | None, after: Change | None, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.is_splitting():
            return forward(*args, **kwargs)
        if before:
            args, kwargs = change_input(before, args, kwargs)
        output = forward(*args, **kwargs)
        return change_output(after, output) if after else output

    def _layout_of_shard(self, x: torch.Tensor) -> TensorLayout:
        # Asked each time, since a layer may be recomputed long after other microbatches ran.
        tp = self.context.tp
        lengths = tp.all_reduce_max([x.shape[1] * (index == tp.index) for index in range(tp.size)], "the length")
        return sequence_layout(x, sum(lengths), self.context)

    def _scatter(self, x: torch.Tensor) -> torch.Tensor:
        return ScatterToTPRegion.apply(x, sequence_layout(x, x.shape[1], self.context), self.context)

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        return GatherFromTPRegion.apply(x, self._layout_of_shard(x), self.context)

    def _gather_for_columns(self, x: torch.Tensor) -> torch.Tensor:
        return gather_from_sequence_region(x, self._layout_of_shard(x), self.context)

    def _drop_differently(self, forward: Forward, x: torch.Tensor) -> torch.Tensor:
        if self.is_splitting():
            self.rng.branch(self.context.tp.index)
        try:
            return forward(x)
        finally:
            self.rng.end()
