"""What dynamo traces in place of the plugin's forwards: the same steps, with no state but handles and sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from colo_plugin.compiled import functions, operators
from colo_plugin.compiled.collectives import Call, Collectives, Tokens, finished
from colo_plugin.compiled.operators import handle_of
from colo_plugin.ops.linear import LocalLinear, compute_dtype
from colo_plugin.ops.sequence import InFlight
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.prober import first_tensor
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward
from colo_plugin.tensor.transfer import drop_borrowed, take
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS, own_heads_of
from colo_plugin.tensor_parallel.region import LinearRegion, Mode, SplitLinear
from colo_plugin.tensor_parallel.sequence import change_input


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

    def __init__(self, module: nn.Dropout, context: PassContext, is_on_shard: Callable[[], bool]) -> None:
        self.module = module
        self.is_on_shard = is_on_shard
        self.draw = Call(partial(_draw_mask, module, context))
        self.seed: Tensor | None = None
        self.num_calls = 0  # in this call of the layer, which may use one module twice

    def draw_seed(self) -> None:
        """It is an input of the graph, so recomputation draws the same mask."""
        is_active = self.module.training and self.module.p > 0 and self.is_on_shard()
        self.seed = torch.randint(2**62, (1,), device="cpu") if is_active else None
        self.num_calls = 0

    def run(self, input: Tensor) -> Tensor:
        if self.seed is None:
            return own_forward(self.module, input)
        self.num_calls += 1
        like = input.new_empty(0, dtype=torch.bool)
        mask = operators.mask(like, input.shape, self.seed, self.num_calls, self.draw.handle)
        return input * mask * (1 / (1 - self.module.p) if self.module.p < 1 else 0.0)


def _draw_mask(module: nn.Dropout, context: PassContext, seed: Tensor, shape: Sequence[int]) -> InFlight:
    with RngFork(context.device).seeded(int(seed), context.tp.index):
        return finished(torch.empty(shape, dtype=torch.bool, device=context.device).bernoulli_(1 - module.p))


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


def local_experts(collectives: Collectives, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    entered = {name: collectives.enter(value) for name, value in kwargs.items()}
    output = forward(*collectives.enter(args), **entered)
    return collectives.leave(output.to(compute_dtype(output))).to(output.dtype)


def unchanged(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class LocalBlock:
    """A `LinearRegion` that runs on this rank's heads or features. With `tokens`, it may take and give shards."""

    def __init__(self, region: LinearRegion, collectives: Collectives, tokens: Tokens | None) -> None:
        self.collectives = collectives
        self.tokens = tokens
        self.positional = region.positional
        self.heads = region.heads
        self.enters_inputs = region.mode == Mode.FROM_INPUTS
        self.only_projects_input = region.only_projects_input

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        gathered = None
        if self.tokens is not None and self.tokens.are_split:
            args, kwargs = change_input(self._gather, args, kwargs)
            gathered = args[0] if args else kwargs["hidden_states"]
        first = first_tensor([*args, *kwargs.values()])

        def local(name: str, value: Any) -> Any:
            return value if value is gathered else self._local(name, value, len(first))

        names = [*self.positional, *[""] * len(args)]
        local_args = [local(name, value) for name, value in zip(names, args, strict=False)]
        return forward(*local_args, **{name: local(name, value) for name, value in kwargs.items()})

    def _gather(self, x: Tensor) -> Tensor:
        assert self.tokens is not None
        return self.tokens.enter(x.to(compute_dtype(x)) if self.only_projects_input else x)

    def _local(self, name: str, value: Any, batch_size: int) -> Any:
        if self.heads is not None and name in PER_HEAD_ARGUMENTS and isinstance(value, Tensor):
            is_whole = own_heads_of(name, value, self.heads, batch_size) is not value
            return own_heads_of(name, self.collectives.enter(value), self.heads, batch_size) if is_whole else value
        return self.collectives.enter(value) if self.enters_inputs else value

    def run_row(self, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = forward(x, *args, **kwargs)
        if self.tokens is not None and self.tokens.are_split:
            return self.tokens.leave(output)
        return self.collectives.leave(output)

    def run_plain_row(self, linear: Linear, forward: Forward, x: Tensor) -> Tensor:
        """One with no adapter, which needs no copy between its product and the sum."""
        tokens, shape = self.tokens, (*x.shape[:-1], linear.width)
        if tokens is None or not tokens.are_split:
            reduce, gather = self.collectives.reduce.handle, None
        else:
            reduce, gather = tokens.reduce_scatter.handle, tokens.all_gather.handle
            shape = tokens.own_shape(shape)
        return functions.linear(x, compute_dtype(x), shape, linear.anchor, linear.handle, reduce, gather)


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
            return self.collectives.leave(forward(own, *args, **kwargs))
        own = local_column(self.collectives, forward, x, *args, **kwargs)
        return functions.move(own, shape, self.gather.handle, self.take.handle)


def _gather_features(split: SplitLinear, x: Tensor, shape: Sequence[int]) -> InFlight:
    layout = split.layout(x)
    return finished(split.context.redistribute(x, layout, layout.replicated()))


def _take_features(split: SplitLinear, x: Tensor, shape: Sequence[int]) -> InFlight:
    layout = split.layout(x)
    return finished(drop_borrowed(take(x, layout), layout))
