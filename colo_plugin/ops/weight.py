"""One parameter of the model: its layout, where its values are, and where its gradient goes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import nn

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.collectives import move, take_owned
from colo_plugin.ops.scope import Scope
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.layout import Layout, ProcessMesh, Replicate, Shard


class Home(Protocol):
    offloads: bool

    def read(self, weight: Weight) -> torch.Tensor:
        """The local values, on the device."""

    def gradient(self, weight: Weight) -> AbstractContextManager[tuple[torch.Tensor, bool]]:
        """The buffer to add to, and whether it still holds garbage and must be overwritten."""

    def reserve(self, nbytes: int) -> None:
        """The running layer is about to take this much, which its batch's shape does not tell."""


class Weight:
    def __init__(self, name: str, parameter: nn.Parameter, split: Shard | None, scope: Scope) -> None:
        self.name, self.scope, self.split = name, scope, split
        self.owners: list[tuple[nn.Module, str]] = []  # more than one when tied
        self.original = parameter  # what the user's optimizer may refer to
        self.public: torch.Tensor = parameter  # what `model.parameters()` gives
        self.shape, self.dtype, self.is_trainable = parameter.shape, parameter.dtype, parameter.requires_grad
        self.layout = Layout(tuple(self.shape), ProcessMesh(scope.tp.ranks, ["tp"]), (split or Replicate(),))
        self.local_shape = torch.Size(self.layout.local_shape(world_rank()))
        self.stages: tuple[int, ...] = (0,)
        self.home: Home | None = None  # `None` on a pipeline stage that does not hold it
        self.is_paged = False  # its values are on the device only while in use
        self.is_partial = False  # replicated, but each tp rank sees only a part of its gradient
        self.reader: Callable[[], torch.Tensor] = self.read

    @property
    def anchor(self) -> torch.Tensor | None:
        """The graph input that makes autograd call back for this weight's gradient."""
        is_learning = self.is_trainable and self.public.requires_grad and self.home is not None
        return self.scope.anchor if is_learning or self.scope.is_probing else None

    def local(self) -> torch.Tensor:
        if self.home is None:
            return self._poison()
        return self.home.read(self)

    def _poison(self) -> torch.Tensor:
        self.scope.on_absent(self.name)
        value = self.scope.filler if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device=self.scope.device).expand(self.shape)

    def gradient(self) -> AbstractContextManager[tuple[torch.Tensor, bool]]:
        assert self.home is not None
        return self.home.gradient(self)

    def add_gradient(self, grad: torch.Tensor, scale: float = 1.0) -> None:
        with self.gradient() as (buffer, is_garbage):
            (buffer.zero_() if is_garbage else buffer).add_(grad, alpha=scale)

    def read(self, kind: type[Deferred] = Deferred) -> torch.Tensor:
        """What the model's own code gets for this parameter: the whole value, wherever it is."""
        if self.home is None:
            return kind(self.shape, self.dtype, self.scope.device, self._poison)
        if self.split:
            gather = cache(lambda: move(self.local(), self.layout, self.layout.replicated(), self.scope))
            return ReadWeight.apply(self.anchor, self, kind(self.shape, self.dtype, self.scope.device, gather), True)
        if kind is Deferred and not (self.is_paged or self.is_partial or self.scope.is_probing):
            return self.public
        return self.read_local(kind)

    def read_local(self, kind: type[Deferred] = Deferred) -> torch.Tensor:
        if kind is Deferred and not self.is_paged:
            return ReadWeight.apply(self.anchor, self, self.local(), False)
        values = kind(self.local_shape, self.dtype, self.scope.device, self.local)
        return ReadWeight.apply(self.anchor, self, values, False)


class ReadWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, weight: Weight, values: torch.Tensor, is_gathered: bool) -> torch.Tensor:
        ctx.weights, ctx.is_gathered = [weight], is_gathered
        if isinstance(values, Deferred):
            return type(values)(values.shape, values.dtype, values.device, values.produce)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        (weight,) = ctx.weights
        if weight.scope.wants_weight_gradients():
            weight.add_gradient(take_owned(grad, weight.layout) if ctx.is_gathered else grad)
        return None, None, None, None


class ParameterView(dict[str, Any]):
    """A module's `_parameters`. While the model runs, `module.weight` gives `Weight.reader()`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.weights: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Any:
        weight = self.weights.get(name)
        return weight.reader() if weight and weight.scope.is_running else super().__getitem__(name)


def weights_of(module: nn.Module) -> dict[str, Weight]:
    """A module's own managed weights, by attribute."""
    return getattr(module._parameters, "weights", {})


def weights_within(module: nn.Module) -> list[Weight]:
    return [weight for member in module.modules() for weight in weights_of(member).values()]
