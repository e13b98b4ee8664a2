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

from colo_plugin.comm.group import Pending
from colo_plugin.ops.linear import LocalLinear

Move = Callable[[Tensor, Sequence[int]], Tensor]  # gives a new tensor of that shape
Reduce = Callable[[Tensor], tuple[Tensor, Pending]]  # starts to sum over the tp ranks, and may overwrite its input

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
    return _target(handle)(x, shape)


@_operator("(Tensor like, SymInt[] shape, Tensor seed, Tensor handle)", _of_shape)
def mask(like: Tensor, shape: Sequence[int], seed: Tensor, handle: Tensor) -> Tensor:
    return _target(handle)(seed, shape)


@_operator("(Tensor x, SymInt[] shape, Tensor handle, Tensor? reduce)", _of_shape)
def linear(x: Tensor, shape: Sequence[int], handle: Tensor, reduce: Tensor | None) -> Tensor:
    layer: LocalLinear = _target(handle)
    output = x.new_empty(*x.shape[:-1], layer.width)
    layer.multiply(x, layer.bias.local() if layer.bias and layer.adds_bias else None, output)
    if reduce is not None:
        output, pending = _target(reduce)(output)
        pending.wait()
    return output


@_operator("(Tensor grad, SymInt[] shape, Tensor? x, Tensor handle, int serial)", _of_shape)
def linear_backward(grad: Tensor, shape: Sequence[int], x: Tensor | None, handle: Tensor, serial: int) -> Tensor:
    """The input's gradient, or a zero if `shape` is empty. `serial` keeps a compiler from merging equal calls."""
    layer: LocalLinear = _target(handle)
    result = layer.input_gradient(grad) if shape else grad.new_zeros(())
    _add_gradients(layer, x, grad)
    return result


@_operator(
    "(Tensor[] grads, SymInt[] shape, Tensor? rest, Tensor? x, Tensor[] handles, Tensor reduce, int serial)",
    lambda grads, shape, *_: grads[0].new_empty(shape),
)
def columns_backward(
    grads: list[Tensor],
    shape: Sequence[int],
    rest: Tensor | None,
    x: Tensor | None,
    handles: list[Tensor],
    reduce: Tensor,
    serial: int,
) -> Tensor:
    """The gradient of the columns' common input, summed over tp. Their own gradients are added meanwhile."""
    layers: list[LocalLinear] = [_target(handle) for handle in handles]
    total = layers[0].input_gradient(grads[0])
    for layer, grad in zip(layers[1:], grads[1:], strict=True):
        total.flatten(0, -2).addmm_(grad.flatten(0, -2), layer.matrix(grad.dtype))
    if rest is not None:
        total += rest
    total, pending = _target(reduce)(total)
    for layer, grad in zip(layers, grads, strict=True):
        _add_gradients(layer, x, grad)
    pending.wait()
    return total


def _add_gradients(layer: LocalLinear, x: Tensor | None, grad: Tensor) -> None:
    context = layer.param.context
    if not context.wants_weight_gradients():
        return
    if layer.bias and layer.bias.anchor is not None:
        layer.bias.add_gradient(grad.reshape(-1, layer.width).sum(0), float(layer.adds_bias))
    if x is not None and layer.param.anchor is not None:
        if context.state.postponed is not None:
            x, grad = x.clone(), grad.clone()
        context.run_soon(partial(layer.add_weight_gradient, x, grad))
