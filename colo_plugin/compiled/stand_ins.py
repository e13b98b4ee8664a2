"""What dynamo traces in place of the plugin's forwards: the same steps, with no state but handles and sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from colo_plugin.comm.group import Pending
from colo_plugin.compiled import functions, operators
from colo_plugin.compiled.operators import Move, Reduce, handle_of
from colo_plugin.ops.linear import LocalLinear, compute_dtype
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.prober import first_tensor
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward
from colo_plugin.tensor.transfer import drop_borrowed, take
from colo_plugin.tensor_parallel.heads import HeadShare
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS, own_heads_of
from colo_plugin.tensor_parallel.region import SplitLinear


class Call:
    """A function, and the handle by which an operator finds it."""

    def __init__(self, function: Move | Reduce) -> None:
        self.function = function
        self.handle = handle_of(function)


class Collectives:
    """Into and out of a tp region whose input and output are whole on every rank."""

    def __init__(self, context: PassContext) -> None:
        self.reduce = Call(partial(_start_all_reduce, context))
        self.reduce_copy = Call(partial(_all_reduce_copy, context))

    def enter(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self.enter(item) for item in value)
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        return functions.enter(value, value.shape, None, self.reduce.handle, self.reduce_copy.handle)

    def leave(self, x: Tensor) -> Tensor:
        return functions.move(x, x.shape, self.reduce_copy.handle, None)


def _start_all_reduce(context: PassContext, x: Tensor) -> tuple[Tensor, Pending]:
    return x, context.tp.all_reduce(x)


def _all_reduce_copy(context: PassContext, x: Tensor, shape: Sequence[int]) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    context.tp.all_reduce(total).wait()
    return total


class Linear:
    """A `LocalLinear`."""

    def __init__(self, local: LocalLinear) -> None:
        self.local = local
        self.handle = handle_of(local)
        self.width = local.width
        self.anchor: Tensor | None = None

    def follow_requires_grad(self) -> None:
        self.anchor = self.local.param.anchor
        if self.anchor is None and self.local.bias is not None:
            self.anchor = self.local.bias.anchor

    def run(self, input: Tensor) -> Tensor:
        return functions.linear(input, compute_dtype(input), (*input.shape[:-1], self.width), self.anchor, self.handle)


class ShardDropout:
    """An `nn.Dropout` on this rank's shard. A graph's own random numbers are the same on every tp rank."""

    def __init__(self, module: nn.Dropout, context: PassContext) -> None:
        self.module = module
        self.draw = Call(partial(_draw_mask, module, context))
        self.seed: Tensor | None = None

    def draw_seed(self) -> None:
        """It is an input of the graph, so recomputation draws the same mask."""
        self.seed = torch.randint(2**62, (1,), device="cpu") if self.module.training and self.module.p else None

    def run(self, input: Tensor) -> Tensor:
        if self.seed is None:
            return input
        scale = 1 / (1 - self.module.p) if self.module.p < 1 else 0.0
        return (
            input
            * operators.mask(input.new_empty(0, dtype=torch.bool), input.shape, self.seed, self.draw.handle)
            * scale
        )


def _draw_mask(module: nn.Dropout, context: PassContext, seed: Tensor, shape: Sequence[int]) -> Tensor:
    with RngFork(context.device).seeded(int(seed), context.tp.index):
        return torch.empty(shape, dtype=torch.bool, device=context.device).bernoulli_(1 - module.p)


class Recording:
    """Takes the outputs of some modules out of the graph, each with its module's number."""

    def __init__(self) -> None:
        self.outputs: list[tuple[int, Any]] = []

    def run(self, number: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self.outputs.append((number, output))
        return output

    def take(self) -> list[tuple[int, Any]]:
        outputs, self.outputs = self.outputs, []
        return outputs


def own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def local_column(collectives: Collectives, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(collectives.enter(x), *args, **kwargs)


def local_row(collectives: Collectives, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return collectives.leave(forward(x, *args, **kwargs))


def plain_row(collectives: Collectives, linear: Linear, forward: Forward, x: Tensor) -> Tensor:
    """One with no adapter, which needs no copy between its product and the sum."""
    shape = (*x.shape[:-1], linear.width)
    return functions.linear(x, compute_dtype(x), shape, linear.anchor, linear.handle, collectives.reduce.handle)


def local_experts(collectives: Collectives, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    entered = {name: collectives.enter(value) for name, value in kwargs.items()}
    return collectives.leave(forward(*collectives.enter(args), **entered))


def unchanged(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class LocalBlock:
    """A `LinearRegion` that runs on this rank's heads or features."""

    def __init__(
        self, collectives: Collectives, positional: list[str], heads: HeadShare | None, enters_inputs: bool
    ) -> None:
        self.collectives = collectives
        self.positional = positional
        self.heads = heads
        self.enters_inputs = enters_inputs

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        names = [*self.positional, *[""] * len(args)]
        first = first_tensor([*args, *kwargs.values()])
        local_args = [self._local(name, value, first) for name, value in zip(names, args, strict=False)]
        return forward(*local_args, **{name: self._local(name, value, first) for name, value in kwargs.items()})

    def _local(self, name: str, value: Any, first: Tensor) -> Any:
        if self.heads is not None and name in PER_HEAD_ARGUMENTS and isinstance(value, Tensor):
            is_whole = own_heads_of(name, value, self.heads, len(first)) is not value
            return own_heads_of(name, self.collectives.enter(value), self.heads, len(first)) if is_whole else value
        return self.collectives.enter(value) if self.enters_inputs else value


class Gathered:
    """A `SplitLinear` that takes and gives whole tensors."""

    def __init__(self, collectives: Collectives, split: SplitLinear) -> None:
        self.collectives = collectives
        self.is_row = split.projection.is_row
        assert split.param.spec.split is not None
        self.width = split.param.local_shape[split.param.spec.split.dim] if self.is_row else split.width
        self.gather = Call(partial(_gather_features, split))
        self.take = Call(partial(_take_features, split))

    def run(self, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = (*x.shape[:-1], self.width)
        if self.is_row:
            own = functions.move(x, shape, self.take.handle, self.gather.handle)
            return local_row(self.collectives, forward, own, *args, **kwargs)
        own = local_column(self.collectives, forward, x, *args, **kwargs)
        return functions.move(own, shape, self.gather.handle, self.take.handle)


def _gather_features(split: SplitLinear, x: Tensor, shape: Sequence[int]) -> Tensor:
    layout = split.layout(x)
    return split.context.redistribute(x, layout, layout.replicated())


def _take_features(split: SplitLinear, x: Tensor, shape: Sequence[int]) -> Tensor:
    layout = split.layout(x)
    return drop_borrowed(take(x, layout), layout)
