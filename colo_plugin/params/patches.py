"""Changes to a user's objects, which can all be taken back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Self

from torch.utils.hooks import RemovableHandle

_UNSET = object()


def _put_back(attributes: dict[str, Any], name: str, old: object) -> None:
    if old is _UNSET:
        attributes.pop(name, None)
    else:
        attributes[name] = old


class Patches:
    """Records each change, and takes them back in reverse order: by `undo`, or at the end of a `with` block."""

    def __init__(self) -> None:
        self.undoers: list[Callable[[], Any]] = []
        self._first_values: defaultdict[int, dict[str, object]] = defaultdict(dict)  # by the id of the attributes
        self._hook_ids: set[int] = set()
        self._nested: list[Patches] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def on_undo(self, action: Callable[[], Any]) -> None:
        """If it is a hook's `remove` or another's `undo`, `unpatched` leaves out those changes too."""
        self.undoers.append(action)
        owner = getattr(action, "__self__", None)
        if isinstance(owner, RemovableHandle):
            self._hook_ids.add(owner.id)
        elif isinstance(owner, Patches):
            self._nested.append(owner)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute on the instance itself, where it hides a method or a parameter of that name."""
        attributes = vars(owner)
        old = attributes.get(name, _UNSET)
        attributes[name] = value
        self._first_values[id(attributes)].setdefault(name, old)
        self.undoers.append(partial(_put_back, attributes, name, old))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Call `wrapper(method, ...)` in a method's place. Its signature stays, since Trainer reads it."""
        method = getattr(owner, name)
        self.set(owner, name, update_wrapper(partial(wrapper, method), method))

    def unpatched(self, owner: object, attributes: dict[str, Any]) -> dict[str, Any]:
        """`attributes`, which are a copy of `owner`'s, as `undo` would leave them. `owner` does not change."""
        for nested in self._nested:
            attributes = nested.unpatched(owner, attributes)
        for name, old in self._first_values.get(id(vars(owner)), {}).items():
            _put_back(attributes, name, old)
        for name, hooks in attributes.items():
            if "_hooks" in name and isinstance(hooks, dict) and not self._hook_ids.isdisjoint(hooks):
                attributes[name] = type(hooks)((key, hook) for key, hook in hooks.items() if key not in self._hook_ids)
        return attributes

    def undo(self) -> None:
        while self.undoers:
            self.undoers.pop()()
        self._first_values.clear()
        self._hook_ids.clear()
        self._nested.clear()
