"""What `prepare` returns where stock accelerate returns a `DistributedDataParallel`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from accelerate.utils import DDPCommunicationHookType
from torch import nn

from colo_plugin.config import refuse

_NO_HOOKS = (
    "DDP communication hooks are not supported, since the plugin reduces the gradients itself. Remove {}. To edit "
    "a gradient, use parameter.register_hook."
)
_OWN_FIELDS = ("_colo_model", "_colo_unsynced")


class AsDDP:
    """A second handle on a model, which adds DDP's interface. It equals the model and shares its attributes.

    The model cannot be its own `.module`, since scripts and libraries unwrap until there is none.
    """

    _colo_model: nn.Module
    _colo_unsynced: set[int]

    def __init_subclass__(cls) -> None:
        """The model's class may keep a registry of its subclasses, and this is no new model."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """As in `type(model).from_pretrained`, which must give an ordinary model."""
        return cls.__bases__[-1](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = self._colo_model
        return model if name == "module" and not hasattr(model, name) else getattr(model, name)

    def __eq__(self, other: object) -> bool:
        return self._colo_model is unwrap(other)

    def __hash__(self) -> int:
        return hash(self._colo_model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Not the model's own reduction, since pickle refuses one that makes an object of another class.
        return operator.getitem, ([self._colo_model], 0)

    def __copy__(self) -> nn.Module:
        return copy.copy(self._colo_model)

    @property
    def require_backward_grad_sync(self) -> bool:
        return id(self._colo_model) not in self._colo_unsynced

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_required: bool) -> None:
        (self._colo_unsynced.discard if is_required else self._colo_unsynced.add)(id(self._colo_model))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(self, state: object, hook: object) -> None:
        refuse([_NO_HOOKS.format("the call of register_comm_hook")])


def wrap(model: nn.Module, unsynced: set[int]) -> nn.Module:
    """`unsynced` holds the model's id while it is inside `no_sync`."""
    kind = type(model)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": _OWN_FIELDS}
    handle: object = object.__new__(type(kind.__name__, (AsDDP, kind), names))
    for name, value in zip(("__dict__", *_OWN_FIELDS), (vars(model), model, unsynced), strict=True):
        object.__setattr__(handle, name, value)
    return cast(nn.Module, handle)


def unwrap(model: Any) -> Any:
    return model._colo_model if isinstance(model, AsDDP) else model


def handler_problems(handler: Any) -> list[str]:
    has_hook = handler is not None and handler.comm_hook != DDPCommunicationHookType.NO
    return [_NO_HOOKS.format("comm_hook from DistributedDataParallelKwargs")] if has_hook else []
