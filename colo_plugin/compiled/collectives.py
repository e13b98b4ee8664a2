"""The tp collectives as dynamo traces them: into and out of a region, on whole sequences or on shards of the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from colo_plugin.compiled import functions
from colo_plugin.compiled.operators import Collective, handle_of
from colo_plugin.ops.sequence import InFlight, own_span, own_tokens, start_all_gather, start_reduce_scatter
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.slots import Forward
from colo_plugin.tensor_parallel.sequence import SequenceParallel, change_input, change_output


class Call:
    """A collective, and the handle by which an operator finds it."""

    def __init__(self, function: Collective) -> None:
        self.function = function
        self.handle = handle_of(function)


def finished(result: Tensor) -> InFlight:
    return lambda: result


class Collectives:
    """For a region whose input and output are whole on every rank."""

    def __init__(self, context: PassContext) -> None:
        self.reduce = Call(partial(_start_all_reduce, context))
        self.reduce_copy = Call(partial(_start_all_reduce_of_copy, context))

    def enter(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self.enter(item) for item in value)
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        return functions.enter(value, value.shape, None, self.reduce.handle, self.reduce_copy.handle)

    def leave(self, x: Tensor) -> Tensor:
        return functions.move(x, x.shape, self.reduce_copy.handle, None)


def _start_all_reduce(context: PassContext, x: Tensor, shape: Sequence[int]) -> InFlight:
    pending = context.tp.all_reduce(x)

    def finish() -> Tensor:
        pending.wait()
        return x

    return finish


def _start_all_reduce_of_copy(context: PassContext, x: Tensor, shape: Sequence[int]) -> InFlight:
    return _start_all_reduce(context, x.clone(memory_format=torch.contiguous_format), shape)


class Tokens:
    """For the blocks of a sequence-parallel layer, between which each rank holds a shard of the tokens."""

    def __init__(self, sequences: SequenceParallel) -> None:
        context = sequences.context
        self.sequences = sequences
        self.all_gather = Call(lambda x, shape: start_all_gather(x, shape[1], context))
        self.reduce_scatter = Call(lambda x, shape: start_reduce_scatter(x, context))
        self.take = Call(lambda x, shape: finished(own_tokens(x, context.tp)))
        # Its shape has the whole length and this rank's. As plain numbers, they would be constants of the graph.
        self.lengths: Tensor | None = None

    def follow_layer(self) -> None:
        length = self.sequences.length
        if length is None:
            self.lengths = None
        else:
            self.lengths = torch.empty(0, length, own_span(length, self.sequences.context.tp)[1], device="cpu")

    @property
    def are_split(self) -> bool:
        return self.lengths is not None

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        assert self.lengths is not None
        return (shape[0], self.lengths.shape[1], *shape[2:])

    def own_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        assert self.lengths is not None
        return (shape[0], self.lengths.shape[2], *shape[2:])

    def enter(self, x: Tensor) -> Tensor:
        reduce = self.reduce_scatter.handle
        return functions.enter(x, self.whole_shape(x.shape), self.all_gather.handle, reduce, reduce)

    def leave(self, x: Tensor) -> Tensor:
        return functions.move(x, self.own_shape(x.shape), self.reduce_scatter.handle, self.all_gather.handle)

    def gather(self, x: Tensor) -> Tensor:
        return functions.move(x, self.whole_shape(x.shape), self.all_gather.handle, self.take.handle)

    def scatter(self, x: Tensor) -> Tensor:
        return functions.move(x, self.own_shape(x.shape), self.take.handle, self.all_gather.handle)

    def run_on_whole(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """For a block that every rank runs alike."""
        if not self.are_split:
            return forward(*args, **kwargs)
        args, kwargs = change_input(self.gather, args, kwargs)
        return change_output(self.scatter, forward(*args, **kwargs))
