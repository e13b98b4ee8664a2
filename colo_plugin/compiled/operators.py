"""The linear layer and the tp collectives as operators that a compiler does not look into.

Each takes a handle: a host tensor that names the object which does the work. A handle is an input of the graph, so one
graph serves every layer. A linear layer's weight is no input, so no graph holds it, and its gradient is no output.

A compiler reuses an operator's inputs and output as soon as it likes. So none of them is kept, changed or shared.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from colo_plugin.ops.linear import LocalLinear
from colo_plugin.ops.sequence import InFlight

# It starts to make a new tensor of that shape. Only one that is passed as `reduce` may overwrite and return its input.
Collective = Callable[[Tensor, Sequence[int]], InFlight]

_TARGETS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_LIBRARY = torch.library.Library("colo", "DEF")


def handle_of(target: Any) -> Tensor:
    """It is valid for as long as `target` lives."""
    number = next(_NUMBERS)
    _TARGETS[number] = target
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def _target(handle: Tensor) -> Any:
    return _TARGETS[int(handle)]


def _operator(schema: str, fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Handles come last, since inductor takes the device from the first tensor."""

    def register(function: Callable[..., Tensor]) -> Any:
        name = function.__name__
        _LIBRARY.define(f"{name}{schema} -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")  # much less host time than `custom_op`
        torch.library.register_fake(f"colo::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.colo, name).default

    return register


def _of_shape(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(shape)


@_operator("(Tensor x, SymInt[] shape, Tensor handle)", _of_shape)
def move(x: Tensor, shape: Sequence[int], handle: Tensor) -> Tensor:
    return _target(handle)(x, shape)()


@_operator("(Tensor like, SymInt[] shape, Tensor seed, int number, Tensor handle)", _of_shape)
def mask(like: Tensor, shape: Sequence[int], seed: Tensor, number: int, handle: Tensor) -> Tensor:
    """A dropout mask. `like` has its dtype and device. Each `number` gives another mask from one seed."""
    return _target(handle)(seed + number, shape)()


@_operator("(Tensor x, SymInt[] shape, Tensor handle, Tensor? reduce)", _of_shape)
def linear(x: Tensor, shape: Sequence[int], handle: Tensor, reduce: Tensor | None) -> Tensor:
    layer: LocalLinear = _target(handle)
    output = x.new_empty(*x.shape[:-1], layer.width)
    layer.multiply(x, layer.bias.local() if layer.bias and layer.adds_bias else None, output)
    return output if reduce is None else _target(reduce)(output, shape)()


@_operator("(Tensor grad, SymInt[] shape, Tensor? x, Tensor handle, int serial)", _of_shape)
def linear_backward(grad: Tensor, shape: Sequence[int], x: Tensor | None, handle: Tensor, serial: int) -> Tensor:
    """The input's gradient, or a zero if `shape` is empty. `serial` keeps a compiler from merging equal calls."""
    layer: LocalLinear = _target(handle)
    result = layer.input_gradient(grad) if shape else grad.new_zeros(())
    _add_gradients([layer], x, [grad])
    return result


@_operator(
    "(Tensor[] grads, SymInt[] shape, Tensor? rest, Tensor? x, Tensor[] handles, Tensor reduce, Tensor? gather, "
    "int serial)",
    lambda grads, shape, *_: grads[0].new_empty(shape),
)
def columns_backward(
    grads: list[Tensor],
    shape: Sequence[int],
    rest: Tensor | None,
    x: Tensor | None,
    handles: list[Tensor],
    reduce: Tensor,
    gather: Tensor | None,
    serial: int,
) -> Tensor:
    """The gradient of the columns' common input, summed over tp. Their own gradients are added meanwhile.

    With `gather`, `x` is this rank's shard of that input, and the whole travels while its gradient is computed.
    """
    layers: list[LocalLinear] = [_target(handle) for handle in handles]
    whole_shape = (*grads[0].shape[:-1], shape[-1])
    gathering = None if x is None or gather is None else _target(gather)(x, whole_shape)
    total = layers[0].input_gradient(grads[0])
    for layer, grad in zip(layers[1:], grads[1:], strict=True):
        total.flatten(0, -2).addmm_(grad.flatten(0, -2), layer.matrix(grad.dtype))
    if rest is not None:
        total += rest
    whole = gathering() if gathering else x
    summing = _target(reduce)(total, shape)
    _add_gradients(layers, whole, grads)
    return summing()


def _add_gradients(layers: Sequence[LocalLinear], x: Tensor | None, grads: Sequence[Tensor]) -> None:
    """The layers share the input `x`, which is `None` if none of them learns."""
    context = layers[0].param.context
    if not context.wants_weight_gradients():
        return
    if x is not None and context.state.postponed is not None:
        x = x.clone()
        grads = [grad.clone() for grad in grads]
    for layer, grad in zip(layers, grads, strict=True):
        if layer.bias and layer.bias.anchor is not None:
            layer.bias.add_gradient(grad.reshape(-1, layer.width).sum(0), float(layer.adds_bias))
        if x is not None and layer.param.anchor is not None:
            context.run_soon(partial(layer.add_weight_gradient, x, grad))
