"""`activation(gate) * up` as one kernel each way, which does not keep the activation's result.

The block's own forward still runs. For the length of the call, its activation only notes its input, and the product
that follows does the work of both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from colo_plugin.ops.compiled import Kernel
from colo_plugin.ops.fused import probing
from colo_plugin.ops.fused.probing import Witness
from colo_plugin.ops.linear import as_rows
from colo_plugin.ops.tokens.shard import TokenShard, on_own_tokens
from colo_plugin.params.recomputation import History
from colo_plugin.params.slots import Forward

aten = torch.ops.aten
IsWatched = Callable[[Iterable[nn.Module]], bool]
_ACTIVATIONS = ("silu", "none", "tanh")  # the last two are GELU, by its approximation
_PRODUCTS = (torch.mul, torch.Tensor.mul, torch.Tensor.__mul__)
_WIDTH = 24


def _activate(activation: str, x: torch.Tensor) -> torch.Tensor:
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate=activation)


def _gated(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    return _activate(activation, gate) * up


def _gated_backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    if activation == "silu":
        grad_gate = aten.silu_backward(grad * up, gate)
    else:
        grad_gate = aten.gelu_backward(grad * up, gate, approximate=activation)
    return grad_gate, grad * _activate(activation, gate)


_FORWARD = Kernel(_gated, (0,), (0,))
_BACKWARD = Kernel(_gated_backward, (0,), (0,), (0,))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        rows = _FORWARD(as_rows(gate), as_rows(up), activation)
        return rows.view_as(gate).detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = _BACKWARD(as_rows(grad), as_rows(gate), as_rows(up), ctx.activation)
        return grad_gate.view_as(gate), grad_up.view_as(gate), None


class _Pending:
    """An activation that has yet to be applied. A block that does more than multiply it fails its probe."""

    def __init__(self, activation: str, gate: torch.Tensor) -> None:
        self.activation = activation
        self.gate = gate

    def __mul__(self, up: Any) -> torch.Tensor:
        gate = self.gate
        is_plain = type(up) is type(gate) and type(gate) in (torch.Tensor, TokenShard)
        if is_plain and up.shape == gate.shape and up.dtype == gate.dtype:
            return on_own_tokens(lambda gate, up: _Gated.apply(gate, up, self.activation), gate, up)
        return _activate(self.activation, gate) * up

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or kwargs:
            return NotImplemented
        left, right = args
        return left * right if isinstance(left, cls) else right * left


class GateMatch(NamedTuple):
    attribute: str
    activation: str


class _Projection:
    """Stands for a child with weights. Each is another function, so that a mix-up of two would show."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.weight = probing.noise(0)  # T5 asks for its dtype

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return x.roll(self.number, -1)


def _identify(function: Any) -> str | None:
    if isinstance(function, nn.Module):
        if function._modules or function._parameters:
            return None
        function = partial(probing.call_stand_in, function, {})
    inputs = [probing.rows_of_all_sizes(9, _WIDTH)]
    want = probing.observe(function, inputs)
    matches = (name for name in _ACTIVATIONS if probing.agree(probing.observe(partial(_activate, name), inputs), want))
    return next(matches, None) if want else None


def match_gate(block: nn.Module) -> GateMatch | None:
    if not block._modules or block._parameters or block._buffers:
        return None
    functions = {name: f for name, f in vars(block).items() if f is functional.silu or f is functional.gelu}
    stubs = {name: child and _Projection(number) for number, (name, child) in enumerate(block._modules.items(), 1)}
    inputs = [probing.noise(2, 5, _WIDTH)]

    def observe(attribute: str, stand_in: Any, is_training: bool) -> list[torch.Tensor] | None:
        members = stubs | {attribute: stand_in, "training": is_training}
        return probing.observe(partial(probing.call_stand_in, block, members), inputs)

    for attribute, function in (block._modules | functions).items():
        if activation := _identify(function):
            pending, plain = partial(_Pending, activation), partial(_activate, activation)
            runs = ((observe(attribute, pending, mode), observe(attribute, plain, mode)) for mode in (True, False))
            if all(probing.agree(got, want) for got, want in runs):
                return GateMatch(attribute, activation)
    return None


class Passes:
    """Notes where the latest forward pass began among autograd's nodes, which are numbered in order."""

    def __init__(self) -> None:
        self.start = 0

    def call(self, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self.start = torch._C._autograd._get_sequence_nr()
        return call(*args, **kwargs)


class FusedGate:
    """A gated block's forward. The activation runs by itself if it was replaced, or if a hook would see it."""

    def __init__(self, block: nn.Module, match: GateMatch, is_watched: IsWatched, passes: Passes) -> None:
        self.block = block
        self.attribute = match.attribute
        self.function = getattr(block, match.attribute)
        self.pending = partial(_Pending, match.activation)
        self.is_watched = is_watched
        self.passes = passes
        self.history = History(False)  # whether it fused
        self.witness = Witness(block)
        self.function_witness = Witness(self.function) if isinstance(self.function, nn.Module) else None

    def _can_fuse(self) -> bool:
        function = self.function
        if getattr(self.block, self.attribute) is not function or not self.witness.holds():
            return False
        if self.function_witness is None:
            return True
        has_own_forward = getattr(function.forward, "__func__", None) is type(function).forward
        return has_own_forward and self.function_witness.holds() and not self.is_watched((function,))

    def _fuses(self) -> bool:
        """Recomputation has to save what its forward pass saved, though a hook may have come or gone since."""
        if (node := torch._C._current_autograd_node()) is not None:
            return self.history.at(node)
        fuses = self._can_fuse()
        self.history.note(fuses, self.passes.start)
        return fuses

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        block = self.block
        if len(args) + len(kwargs) != 1 or not self._fuses():
            return type(block).forward(block, *args, **kwargs)
        attributes = vars(block)
        attributes[self.attribute] = self.pending  # it hides a child of that name
        try:
            return type(block).forward(block, *args, **kwargs)
        finally:
            if self.function_witness:
                attributes.pop(self.attribute, None)
            else:
                attributes[self.attribute] = self.function
