"""Changes to a user's objects, which can all be taken back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Self

_UNSET = object()


class Patches:
    """Records each change, and takes them back in reverse order: by `undo`, or at the end of a `with` block."""

    def __init__(self) -> None:
        self.undoers: list[Callable[[], Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def on_undo(self, action: Callable[[], Any]) -> None:
        self.undoers.append(action)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute on the instance itself, where it hides a method or a parameter of that name."""
        attributes = vars(owner)
        old = attributes.get(name, _UNSET)
        attributes[name] = value
        self.undoers.append(lambda: attributes.pop(name, None) if old is _UNSET else attributes.update({name: old}))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Call `wrapper(method, ...)` in a method's place. Its signature stays, since Trainer reads it."""
        method = getattr(owner, name)
        self.set(owner, name, update_wrapper(partial(wrapper, method), method))

    def undo(self) -> None:
        while self.undoers:
            self.undoers.pop()()
