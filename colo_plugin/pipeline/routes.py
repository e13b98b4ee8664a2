"""Walks the autograd graph to find the paths from a stage's layers to the loss.

Only a stage's output travels to the next stage. A value that takes any other route, such as an attribute, a hook or a
list, exists on one stage alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves


def next_node() -> int:
    """Autograd numbers its nodes as it makes them."""
    return torch.autograd._get_sequence_nr()


def nodes_of(tree: Any) -> list[Node]:
    return [leaf.grad_fn for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None]


def walk(roots: Iterable[Node], stops_at: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node that a backward pass would reach, up to and including those where it stops."""
    waiting = list(roots)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        if not stops_at(node):
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    waiting.append(parent)


class _Marker:
    """Lives as long as the node that holds it."""


@dataclass(eq=False)
class Trail:
    """Which nodes one run of a virtual stage made, and what is known about their routes. It keeps no node alive."""

    virtual_stage: int
    first_node: int = field(default_factory=next_node)
    layers: list[tuple[int, range]] = field(default_factory=list)  # each layer's number, and those of its nodes
    exits: set[int] = field(default_factory=set)  # the nodes of what the stage hands on
    markers: weakref.WeakSet[_Marker] = field(default_factory=weakref.WeakSet)
    is_hooked: bool = False  # a script's hook watches the stage
    is_inspected: bool = False  # the run went on to the loss, whose graph was read
    failure: str = ""  # why it did not get that far

    def layer_of(self, node: Node) -> int | None:
        number = node._sequence_nr()
        return next((layer for layer, numbers in self.layers if number in numbers), None)

    def is_in_layers(self, node: Node) -> bool:
        return self.layer_of(node) is not None

    def add_exits(self, tree: Any) -> None:
        self.exits.update(node._sequence_nr() for node in nodes_of(tree))

    def mark(self, tree: Any) -> None:
        """Whatever is computed from these tensors keeps their nodes alive."""
        for node in nodes_of(tree)[:1]:
            node.metadata["colo_marker"] = marker = _Marker()  # type: ignore[index]
            self.markers.add(marker)

    @property
    def is_held(self) -> bool:
        """After the backward pass: whether something outside the pipeline still holds a value with a graph."""
        return bool(self.markers)


class Poison(torch.autograd.Function):
    """Stands for the output of an earlier stage's layer. Its node shows what was computed from it."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, nans: torch.Tensor, layer: int) -> torch.Tensor:
        ctx.absent_layer = layer
        return nans.data  # a tensor of its own to autograd, which the model may change in place

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None, None]:
        return None, None, None


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0)


def poison(blank: torch.Tensor, layer: int, is_traced: bool) -> torch.Tensor:
    """All the earlier layers' outputs share the bytes of one `blank`, so a stub launches no kernel."""
    if not (is_traced and blank.is_floating_point()):
        return blank.data
    return Poison.apply(blank.new_empty(0).requires_grad_(), blank, layer)
