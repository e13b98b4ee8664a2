"""The ColoTensor of a split or offloaded parameter, its gradient and its optimizer state.

Elementwise operations work on this rank's share, with no communication. A norm, a sum and a copy into a plain tensor
give the whole tensor's result and take every rank. No other operation lets a share pass for the whole.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.tensor.colo_tensor import ColoTensor, only_lends_dtype
from colo_plugin.tensor.deferred import Deferred, forbid_raw_access
from colo_plugin.tensor.operations import (
    BY_POSITION,
    ELEMENTWISE,
    METADATA,
    RANDOM_LIKE,
    for_each,
    is_in_place,
    operation_name,
)
from colo_plugin.tensor.reductions import find_reduction, reduce_whole
from colo_plugin.tensor.share import Share
from colo_plugin.tensor.share_autograd import NoGradient, ReadShare
from colo_plugin.tensor.transfer import take

logger = logging.getLogger("colo_plugin")
_NEEDS_NO_VALUES = METADATA | {"grad", "use_count"}
_COMPARISONS: dict[str, Callable[..., torch.Tensor]] = {"equal": torch.eq, "allclose": torch.isclose}
_plain = torch._C.DisableTorchFunctionSubclass


class Values:
    """A share's elements, flat. A tensor and its aliases, such as `.data`, have the same one."""

    def __init__(self, read: Callable[[], torch.Tensor], on_write: Callable[[bool], None] | None = None) -> None:
        self.read = read
        # Called before a write with `True`, and with `False` when a view is given out that could be written to.
        self.on_write = on_write or (lambda _: None)

    @classmethod
    def of(cls, flat: torch.Tensor) -> Values:
        return cls(lambda: flat)

    def become_a_copy(self) -> None:
        """What `read` gave is about to be replaced, and this one keeps the old values."""
        vars(self).update(vars(Values.of(self.read().clone())))


class FlatShard(ColoTensor):
    """Its `shape` is the whole, or this rank's block under plain tensor parallelism. `numel()` counts the whole."""

    share: Share
    elements: Values
    on_assign: Callable[[torch.Tensor], torch.Tensor] | None = None  # takes `.data`, and gives the new view

    def __new__(
        cls,
        share: Share,
        elements: Values,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool = False,
    ) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=device, requires_grad=requires_grad
        )
        forbid_raw_access(tensor)
        tensor.placed = share.layout
        tensor.share = share
        tensor.elements = elements
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def alias(self, shape: Sequence[int] | None = None) -> FlatShard:
        elements = Values.of(self.elements.read().detach()) if self.elements.read().requires_grad else self.elements
        return FlatShard(self.share, elements, self.shape if shape is None else shape, self.dtype, self.device)

    def _derive(self, flat: torch.Tensor, device: torch.device | None = None) -> FlatShard:
        return FlatShard(self.share, Values.of(flat), self.shape, flat.dtype, device or self.device, flat.requires_grad)

    def _flat(self) -> torch.Tensor:
        """In the graph, if this tensor is."""
        flat = self.elements.read()
        if self.requires_grad and torch.is_grad_enabled() and not flat.requires_grad:
            return ReadShare.apply(self, flat, self.share, self._shows_its_block)
        return flat

    @property
    def _shows_its_block(self) -> bool:
        return self.share.is_block and self.shape == self.share.block_shape

    def to_local(self) -> torch.Tensor:
        """This rank's elements, wherever they lie: its block, or under ZeRO a flat part of it, which may be empty."""
        self.elements.on_write(False)
        return self._flat().view(self.share.block_shape) if self.share.is_block else self._flat()

    def whole(self) -> torch.Tensor:
        """Every rank calls it. It may be a view."""
        share, flat = self.share, self._flat()
        whole = share.gather(flat)
        return NoGradient.apply(flat, whole, share) if flat.requires_grad and not share.is_read_alone else whole

    def _as_block(self) -> ColoTensor:
        if self.share.slicing is None and not self.placed.is_whole and self._shows_its_block:
            return ColoTensor.wrap(self.to_local().to(self.share.device), self.placed)
        return ColoTensor.wrap(take(self.whole().to(self.share.device), self.placed), self.placed)

    def set_dist_spec(self, dist_attr: Any) -> NoReturn:
        self.share.refuse("set_dist_spec")

    def numel(self) -> int:
        return math.prod(self.placed.shape)

    nelement = numel

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.elements.read().untyped_storage()

    def data_ptr(self) -> int:
        """A file writer or a kernel would read as many elements from it as `shape` says."""
        if not self._shows_its_block:
            self.share.refuse("data_ptr")
        return self.to_local().data_ptr()

    @property
    def data(self) -> torch.Tensor:
        return self.alias()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        require_same_kind(self, value, self.placed.shape, f"Assigning .data of {self.share.name}")
        if self.on_assign is None:
            self.elements = Values.of(elements_for(self.share, value).detach())
        else:
            self.elements = self.on_assign(value).elements  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        share = self.share
        return f"ColoTensor({self.elements.read()}, whole={self.placed.shape}, elements={share.start}:{share.stop})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self._derive(self.elements.read().detach().clone()).requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.share.is_whole:
            self.share.refuse("Saving or pickling")
        return self.to_local().detach().clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in _NEEDS_NO_VALUES:
            with _plain():
                return func(*args, **kwargs)
        if name.startswith("foreach_"):
            return for_each(func, name.removeprefix("foreach_"), args, kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        first = next(x for x in tensors if isinstance(x, FlatShard))
        is_writing = is_in_place(func) or name == "setitem" or kwargs.get("inplace")
        target = kwargs["out"] if kwargs.get("out") is not None else tensors[0] if is_writing else None
        if name == "format":
            return repr(first)
        if name == "detach":
            return first.alias()
        if name in ("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor") or only_lends_dtype(name, args):
            return _call_on(func, args, kwargs, lambda x: torch.empty(0, dtype=x.dtype, device=x.device))
        if name in _COMPARISONS and _lead_of(tensors) is not None:
            return bool(_COMPARISONS[name](*args, **kwargs).all())
        if isinstance(target, FlatShard):
            return target._write(func, name, args, kwargs, tensors)
        if target is not None and (name in ELEMENTWISE or name == "setitem"):
            return _call_on(func, args, kwargs, lambda x: x.whole().to(x.device if name == "copy" else target.device))
        if name in RANDOM_LIKE:
            whole = _call_on(func, args, kwargs, lambda x: torch.empty(x.placed.shape, dtype=x.dtype, device=x.device))
            return first._derive(first.share.cut(whole).clone(), whole.device)
        if name in ELEMENTWISE and not (name == "where" and len(tensors) == 1):  # that form returns indices
            lead = first if name in ("to", "type_as") else _lead_of(tensors)
            if lead is not None:
                return lead._elementwise(func, name, args, kwargs)
        is_reducing = args and args[0] is first and not first.share.is_read_alone
        if is_reducing and (reduction := find_reduction(name, args[1:], kwargs, first.share)):
            flat = first._flat()
            like = func(flat.new_ones(2, 2), *args[1:], **kwargs)
            result = reduce_whole(reduction, first.share, flat).to(first.device, like.dtype)
            return (
                NoGradient.apply(flat, result, first.share) if first.share.pp_stages and flat.requires_grad else result
            )
        if len(tensors) > 1:
            return _call_on(func, args, kwargs, lambda x: x._if_whole_here(name).to(x.device))
        return tree_map_only(
            torch.Tensor, first._on_its_device, _call_on(func, args, kwargs, lambda x: x._if_whole_here(name))
        )

    def _on_its_device(self, result: torch.Tensor) -> torch.Tensor:
        """An offloaded share is computed on the host. A view of it stays there, so that an edit reaches it."""
        if result.device == self.device or result.untyped_storage() is self.untyped_storage():
            return result
        return result.to(self.device)

    def _if_whole_here(self, operation: str) -> torch.Tensor:
        """Otherwise, whatever needs only the shape, dtype or device still works."""
        if self.numel() == 1 and operation in ("item", "bool", "tolist"):
            return self.whole()
        if self.share.is_whole:
            return self.to_local()
        if operation in ("tolist", "numpy", "array"):  # these bypass the dispatcher
            self.share.refuse(operation)
        return Deferred(self.shape, self.dtype, self.device, partial(self.share.refuse, operation))

    def _on_elements(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, torch.Tensor]:
        mine = self._flat()

        def cut(operand: torch.Tensor) -> torch.Tensor:
            if operand is self:
                return mine
            if not isinstance(operand, ColoTensor) and not operand.dim():
                return operand if operand.is_cpu else operand.to(mine.device)
            return elements_for(self.share, operand).to(mine.device)

        args, kwargs = tree_map_only(torch.Tensor, cut, (args, kwargs))
        return func(*args, **kwargs), mine

    def _elementwise(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        if name not in ("to", "type_as", "cpu", "cuda") and "device" not in kwargs:
            result, mine = self._on_elements(func, args, kwargs)
            return self if result is mine else self._derive(result)
        # An offloaded share lies on the host, whatever `device` says.
        like = _call_on(func, args, kwargs, lambda x: torch.empty(0, dtype=x.dtype, device=x.device))
        mine = self._flat()
        result = _call_on(func, args, kwargs, lambda x: mine if x is self else like)
        if like.device == self.device and like.dtype == self.dtype and (result is mine or result.device != mine.device):
            return self if name in ("to", "type_as", "cpu", "cuda") and not kwargs.get("copy") else self._derive(result)
        return self._derive(result.clone() if result is mine else result, like.device)

    def _write(
        self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> FlatShard:
        share = self.share
        if self.requires_grad and torch.is_grad_enabled() and not self.elements.read().requires_grad:
            if not func.__module__ == "torch.nn.init":
                raise RuntimeError("A leaf Variable that requires grad is being used in an in-place operation.")
            with torch.no_grad():
                return self._write(func, name, args, kwargs, tensors)
        is_elementwise = name in ELEMENTWISE and _lead_of(tensors) is not None
        if not (is_elementwise or name in BY_POSITION or share.is_whole):
            share.refuse(f"{name} in place")
        self.elements.on_write(True)
        if is_elementwise:
            self._on_elements(func, args, kwargs)
            return self
        if self.shape != self.placed.shape:
            _warn_of_shapes()
        # Each element's new value depends on no other's, so zeros may stand for other ranks' elements.
        mine = self.elements.read()
        whole = share.in_whole(mine.to(self.device))
        _call_on(func, args, kwargs, lambda x: whole if x is self else x.whole().to(x.device))
        mine.copy_(share.cut(whole))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def whole(tensor: FlatShard) -> torch.Tensor:
            return tensor.alias().to_local() if tensor.share.is_whole else tensor.share.refuse(str(func))

        return _call_on(func, args, kwargs or {}, whole)


@functools.cache
def _warn_of_shapes() -> None:
    logger.warning(
        "[colo] A split parameter or its gradient is written by position. Indices count in the whole tensor, but "
        ".shape is this rank's block. Take sizes from size_global(), or edit inside colo_plugin.gathered(model)."
    )


def _call_on(func: Callable[..., Any], args: Any, kwargs: Any, convert: Callable[[FlatShard], torch.Tensor]) -> Any:
    args, kwargs = tree_map_only(FlatShard, convert, (args, kwargs))
    return func(*args, **kwargs)


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.placed.shape if isinstance(tensor, ColoTensor) else tuple(tensor.shape)


def _lead_of(tensors: list[torch.Tensor]) -> FlatShard | None:
    """The operand whose share an elementwise result has, if all can be cut to it."""
    try:
        shape = torch.broadcast_shapes(*map(whole_shape, tensors))
    except RuntimeError:
        return None
    # Such an operand's gradient would be this share's part only.
    if torch.is_grad_enabled() and any(x.requires_grad and not isinstance(x, FlatShard) for x in tensors):
        return None
    shards = [x for x in tensors if isinstance(x, FlatShard) and x.placed.shape == shape]
    return max(shards, key=lambda x: x.share.slicing is not None, default=None)


def elements_for(share: Share, value: torch.Tensor) -> torch.Tensor:
    """The elements of `value` that lie at `share`. It takes every rank only if `value` is sharded in another way."""
    if isinstance(value, FlatShard):
        if not value.share.covers(share):
            return share.cut(value.whole())
        offset = share.start - value.share.start
        return value._flat()[offset : offset + share.stop - share.start]
    if isinstance(value, ColoTensor):
        if value.placed == share.layout:
            return value.to_local().reshape(-1)[share.start : share.stop]
        value = value.view_global(value.placed.shape).to_local()
    return share.cut(value)


def require_same_kind(tensor: torch.Tensor, value: torch.Tensor, shape: Sequence[int], action: str) -> None:
    if whole_shape(value) != tuple(shape) or value.dtype != tensor.dtype:
        raise RuntimeError(
            f"{action} needs a whole {tensor.dtype} tensor of shape {tuple(shape)}, not a {value.dtype} one of "
            f"{whole_shape(value)}. Inside `with colo_plugin.gathered(model):`, a parameter shows its whole shape. "
            "Change a shape or a dtype before the model is prepared, or after colo_plugin.gather_model(model)."
        )


def _check_new_data(tensor: torch.Tensor, new: torch.Tensor) -> bool:
    if isinstance(new, FlatShard):
        raise RuntimeError(
            f"A plain tensor's .data cannot be set to a share of {new.share.name}. On every rank, call "
            "tensor.data.copy_(value), or assign inside `with colo_plugin.gathered(model):`."
        )
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, new)


# `plain.data = shard` would give the plain tensor a null pointer, and this check is the only operator that it calls.
# Only tensors with a `__torch_dispatch__` have this dispatch key.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _check_new_data, "PythonTLSSnapshot")
