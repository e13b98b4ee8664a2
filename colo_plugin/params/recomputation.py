"""Lets a wrapper do in gradient checkpointing's recomputation what it did in the forward pass."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from torch import nn

from colo_plugin.params.patches import Patches

T = TypeVar("T")
_CHECKPOINT = "_gradient_checkpointing_func"
_MOST_CHANGES = 1024  # between a forward pass and its backward


def wrap_checkpoints(modules: Iterable[nn.Module], patches: Patches, wrapper: Callable[..., Any], *bound: Any) -> None:
    """Call `wrapper(*bound, checkpoint, ...)` in the place of each checkpoint function that it does not wrap yet.

    Do it for one call of the model: transformers sets the function anew whenever checkpointing is turned on.
    """
    for module in modules:
        checkpoint = vars(module).get(_CHECKPOINT)
        if checkpoint and getattr(checkpoint, "func", None) != wrapper:
            patches.set(module, _CHECKPOINT, partial(wrapper, *bound, checkpoint))


class History(Generic[T]):
    """What the forward passes chose. Autograd numbers its nodes in order, and a choice holds from a number on."""

    def __init__(self, default: T) -> None:
        self._default = default
        self._changes = deque([(0, default)], maxlen=_MOST_CHANGES)

    @property
    def latest(self) -> T:
        return self._changes[-1][1]

    def note(self, choice: T, start: int) -> None:
        if choice != self.latest:
            self._changes.append((start, choice))

    def at(self, node: Any) -> T:
        """The choice of the pass that made this autograd node."""
        number = node._sequence_nr()
        return next((choice for start, choice in reversed(self._changes) if start <= number), self._default)
