"""Sequence parallelism: between a layer's blocks, each rank holds only its share of the tokens.

A forward with no graph keeps whole sequences, which generation needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from colo_plugin.ops.entry import gather_and_enter
from colo_plugin.ops.linear import compute_dtype
from colo_plugin.ops.sequence import GatherFromSequenceRegion, ScatterToSequenceRegion
from colo_plugin.params.module_view import params_within
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor_parallel.region import LinearRegion, Mode, Region, never

Change = Callable[[torch.Tensor], torch.Tensor]
Runs = Sequence[Sequence[nn.Module]]  # stretches of layers, in which each hands its output straight to the next


def change_input(change: Change, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def change_output(change: Change, output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def _hidden_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


class _LayerCall(NamedTuple):
    """One call of a layer, whose backward pass has begun."""

    graph_task: int
    nodes: range  # autograd numbers them in order
    length: int


class SequenceParallel:
    """Scatters the tokens at the start of each run of layers, and gathers them for every block that mixes them."""

    def __init__(self, regions: Sequence[Region], context: PassContext) -> None:
        self.context = context
        self.rng = RngFork(context.device)
        self.fusable = {r.module: r for r in regions if isinstance(r, LinearRegion) and r.mode == Mode.FROM_INPUTS}
        self.mixers: list[nn.Module] = []  # the blocks that get whole sequences
        self.dropouts: list[nn.Dropout] = []  # between the blocks
        self.shows_shards: list[nn.Module] = []  # to a hook
        self.partial: list[ManagedParam] = []  # for no other reason than that the tokens are split
        self.is_open: Callable[[], bool] = never
        self.length: int | None = None  # of the whole sequences, while a layer runs
        # A layer may be recomputed long after other microbatches ran. If all of it is, its input has the same storage.
        self._lengths: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._in_backward: _LayerCall | None = None  # for recomputation that starts inside a layer's forward

    def is_splitting(self) -> bool:
        return self.context.state.has_graph and not self.is_open()

    def install(self, runs: Runs, patches: Patches) -> None:
        for layers in runs:
            for layer in layers:
                wrapper = partial(self._run_layer, layer is layers[0], layer is layers[-1])
                wrap_forward(layer, Slot.SEQUENCE_PARALLEL, wrapper, patches)
                self._split_layer(layer, patches)

    def _split_layer(self, layer: nn.Module, patches: Patches) -> None:
        on_whole_sequence: list[ManagedParam] = []
        sees_whole: set[nn.Module] = set()
        for child in layer.children():
            if child in self.fusable:
                self._wrap(child, partial(self._gather_for_columns, self.fusable[child]), None, patches)
                patches.set(self.fusable[child], "scatters_sequence", self.is_splitting)
                self.mixers.append(child)
            elif isinstance(child, nn.Dropout):
                wrap_forward(child, Slot.SEQUENCE_PARALLEL, self._drop_differently, patches)
                self.dropouts.append(child)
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

    def _run_layer(self, is_first: bool, is_last: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_splitting():
            return forward(*args, **kwargs)
        hidden = args[0] if args else kwargs["hidden_states"]
        if is_first:
            length = hidden.shape[1]
            args, kwargs = change_input(self._scatter, args, kwargs)
        else:
            length = self._lengths.get(hidden.untyped_storage()) or self.length_of(hidden)
        first_node = torch._C._autograd._get_sequence_nr()
        self.length = length
        try:
            output = forward(*args, **kwargs)
            if is_last:
                output = change_output(self._gather, output)
        finally:
            self.length = None
        hidden = _hidden_of(output)
        if not is_last:
            self._lengths[hidden.untyped_storage()] = length
        if hidden.grad_fn is not None:
            nodes = range(first_node, torch._C._autograd._get_sequence_nr())
            hidden.grad_fn.register_prehook(partial(self._note_backward, nodes, length))
        return output

    def _note_backward(self, nodes: range, length: int, _: object) -> None:
        self._in_backward = _LayerCall(torch._C._current_graph_task_id(), nodes, length)

    def length_of(self, shard: torch.Tensor) -> int:
        """Of the whole sequences in the layer that runs or is being recomputed."""
        if self.length is not None:
            return self.length
        call = self._in_backward
        is_same_pass = call is not None and call.graph_task == torch._C._current_graph_task_id()
        if call and is_same_pass and torch._C._current_autograd_node()._sequence_nr() in call.nodes:
            return call.length
        return self._add_up_lengths(shard)

    def _wrap(self, module: nn.Module, before: Change, after: Change | None, patches: Patches) -> None:
        wrap_forward(module, Slot.SEQUENCE_PARALLEL, partial(self._run_block, before, after), patches)

    def _run_block(self, before: Change, after: Change | None, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_splitting():
            return forward(*args, **kwargs)
        args, kwargs = change_input(before, args, kwargs)
        output = forward(*args, **kwargs)
        return change_output(after, output) if after else output

    def _add_up_lengths(self, shard: torch.Tensor) -> int:
        """On the host. Only nested recomputation, or a block that a script calls by itself, comes to this."""
        tp = self.context.tp
        return sum(tp.all_reduce_max([shard.shape[1] * (index == tp.index) for index in range(tp.size)], "the length"))

    def _scatter(self, x: torch.Tensor) -> torch.Tensor:
        return ScatterToSequenceRegion.apply(x, self.context)

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        return GatherFromSequenceRegion.apply(x, self.length_of(x), self.context)

    def _gather_for_columns(self, region: LinearRegion, x: torch.Tensor) -> torch.Tensor:
        dtype = compute_dtype(x) if region.only_projects_input else x.dtype
        return gather_and_enter(x, self.length_of(x), dtype, self.context)

    def _drop_differently(self, forward: Forward, x: torch.Tensor) -> torch.Tensor:
        if self.is_splitting():
            self.rng.branch(self.context.tp.index)
        try:
            return forward(x)
        finally:
            self.rng.end()
