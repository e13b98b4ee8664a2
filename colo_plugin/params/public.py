"""The `nn.Parameter` objects that a script holds while its model is sharded.

They are the script's own objects with another class, so a reference from before `prepare` stays valid. Their `.grad`,
`.data` and hooks lead to the engine's gradient, weights and backward pass.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from colo_plugin.tensor.flat_shard import FlatShard, Values, elements_for, require_same_kind

LINK = "_colo_param"
Hooks = OrderedDict[int, Callable[..., Any]]
# torch's own attributes, which the classes below hide.
NATIVE: dict[str, Any] = {name: getattr(torch.Tensor, name) for name in ("data", "grad")}
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward)
HOOK_DICTS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Link(Protocol):
    """The parameter's `ManagedParam`."""

    hooks: Hooks
    post_accumulate_hooks: Hooks
    data_in_hook: Callable[[], torch.Tensor] | None

    def read_gradient(self) -> torch.Tensor | None: ...

    def set_gradient(self, grad: torch.Tensor | None) -> None: ...

    def expose(self) -> None: ...

    def note_alias(self, alias: torch.Tensor) -> None: ...

    def displace(self, values: torch.Tensor) -> None: ...

    def differentiate(self, *args: Any, **kwargs: Any) -> Any: ...


class PublicParameter(nn.Parameter):
    """torch never calls its hooks, since most gradients bypass autograd's accumulation. The engine does."""

    _colo_param: Link

    @property
    def grad(self) -> torch.Tensor | None:
        return self._colo_param.read_gradient()

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._colo_param.set_gradient(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._register(self._colo_param.hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._register(self._colo_param.post_accumulate_hooks, hook)

    def _register(self, hooks: Hooks, hook: Callable[..., Any]) -> RemovableHandle:
        if not self.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle


def _differentiate(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if func is torch.autograd.backward:
        raise RuntimeError("backward(inputs=...) cannot pick a prepared model's parameters. Freeze the others instead.")
    return next(x for x in args[1] if isinstance(x, PublicParameter))._colo_param.differentiate(*args, **kwargs)


def _note_view(result: Any) -> None:
    """An edit through a view's `.data`, as in `weight[0].data.zero_()`, does not count in the weight's version."""
    if type(result) is torch.Tensor and result._base is not None and LINK in vars(result._base):
        vars(result._base)[LINK].expose()


class Leaf(PublicParameter):
    """What the model's own code gets for a weight that stays whole and on the device: real storage and no dispatch."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a new parameter by calling an old one's type."""
        return nn.Parameter(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        alias = NATIVE["data"].__get__(self)
        self._colo_param.note_alias(alias)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        require_same_kind(self, value, self.shape, "Assigning .data")
        values = value.detach().whole().clone() if isinstance(value, FlatShard) else value.detach()  # type: ignore[attr-defined]
        self._colo_param.displace(values.to(self.device).contiguous())

    def _plain_copy(self) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self._plain_copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle of its own storage would take the whole chunk along."""
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


class WholeParameter(Leaf):
    """The script's own object for such a weight. It differs from a plain one only in how it is differentiated."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATING:
            return _differentiate(func, args, kwargs)
        if all(kind is torch.Tensor or issubclass(kind, WholeParameter) for kind in types):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs or {})
            if func is torch.Tensor.detach and LINK in vars(args[0]):  # as `state_dict` does
                args[0]._colo_param.note_alias(result)
            else:
                _note_view(result[0] if isinstance(result, tuple) and result else result)
            return result
        # Another subclass decides, and may know plain tensors only.
        args, kwargs = tree_map_only(WholeParameter, lambda x: x.as_subclass(torch.Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)


class ShardedParameter(FlatShard, PublicParameter):
    """Split over ranks or stages, or offloaded."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATING:
            return _differentiate(func, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        whole = self._colo_param.data_in_hook
        return whole() if whole else self.alias()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, FlatShard) and value.elements is self.elements:  # as in `p.data += 1`
            return
        require_same_kind(self, value, self.placed.shape, f"Assigning .data of {self.share.name}")
        new = elements_for(self.share, value.detach())
        old = weakref.ref(self.elements)
        self.elements = Values(self.elements.read, self.elements.on_write)
        if (aliased := old()) is not None:  # as in `backup = p.data; p.data = average`
            aliased.become_a_copy()
        self.elements.on_write(True)
        self.elements.read().copy_(new)


@cache
def whole_class(kind: type) -> type:
    """A script's own subclass keeps its methods."""
    return WholeParameter if kind is nn.Parameter else type(kind.__name__, (WholeParameter, kind), {})


def exchange(left: torch.Tensor, right: torch.Tensor) -> None:
    """Each object becomes the other tensor. Unlike `swap_tensors`, it lets an old graph keep what it refers to."""
    hooks = [(name, getattr(left, name), getattr(right, name)) for name in HOOK_DICTS]
    torch._C._swap_tensor_impl(left, right)
    left.__class__, right.__class__ = type(right), type(left)
    left.__dict__, right.__dict__ = right.__dict__, left.__dict__
    with torch._C.DisableTorchFunctionSubclass():
        for name, of_left, of_right in hooks:
            setattr(left, name, of_right)
            setattr(right, name, of_left)
