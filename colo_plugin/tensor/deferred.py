"""A tensor with a shape and no storage, whose value is produced each time that an operation needs it.

It stands for weights that are elsewhere: on other ranks, on the host, or on disk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.config import Refusal

aten = torch.ops.aten
# Autograd saves the results of these, so they stay deferred too, or a graph would pin the real weight.
_VIEWS = {
    aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.expand,
    aten.select, aten.slice, aten.squeeze, aten.unsqueeze, aten.split, aten.split_with_sizes, aten.unbind,
}  # fmt: skip
_COPIES = {aten._to_copy, aten.clone, aten.cat, aten.stack}


class Deferred(torch.Tensor):
    """An operation or a call of `data_ptr` produces its values, so a kernel gets real memory."""

    source: Callable[[], torch.Tensor]
    kept: torch.Tensor | None = None  # the values, once they were edited or their address was taken
    inputs: Sequence[torch.Tensor] = ()  # of the view or copy that made it
    is_private_copy = False
    lends_storage = False  # otherwise, code that counts bytes by storage would load it
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        source: Callable[[], torch.Tensor],
        strides: Sequence[int] | None = None,
    ) -> Self:
        device = torch.device(device)
        tensor = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), strides=strides, dtype=dtype, device=device)
        forbid_raw_access(tensor)
        tensor.source = source
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def produce(self) -> torch.Tensor:
        return self.source() if self.kept is None else self.kept

    def _keep(self) -> torch.Tensor:
        values = self.produce()
        if values.stride() != self.stride() or (self.lends_storage and values.storage_offset()):
            values = values.new_empty_strided(self.shape, self.stride()).copy_(values)
        self.kept = values
        return values

    def data_ptr(self) -> int:
        """It stays valid for as long as this object lives."""
        return self._keep().data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._keep().untyped_storage() if self.lends_storage else torch.UntypedStorage(0)

    def tolist(self) -> Any:
        return self.produce().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.produce().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.produce().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.produce().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run() -> Any:
            real_args, real_kwargs = tree_map_only(Deferred, lambda x: x.produce(), (args, kwargs))
            return func(*real_args, **real_kwargs)

        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        is_copy = func.overloadpacket in _COPIES
        if (is_copy or func.overloadpacket in _VIEWS) and all(isinstance(x, Deferred) for x in tensors):
            on_meta = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory")}
            like = func(*tree_map_only(Deferred, _meta_like, args), **on_meta)
            device = kwargs.get("device") or tensors[0].device
            if isinstance(like, torch.Tensor):
                results = [cls.derive(like, device, run)]
            else:
                results = [cls.derive(x, device, lambda i=i: run()[i]) for i, x in enumerate(like)]  # type: ignore[misc]
            for result in results:
                result.inputs = tensors
                result.is_private_copy = is_copy
                result.lends_storage = tensors[0].lends_storage  # type: ignore[attr-defined]
            return results[0] if isinstance(like, torch.Tensor) else results
        if func._schema.is_mutable and isinstance(target := tensors[0], Deferred):
            if not target.is_private_copy:
                target.produce()  # a stand-in with no value has the better message
                refuse_edit(str(func))
            target.kept = target.produce()
            run()
            return target
        return run()

    @classmethod
    def derive(cls, like: torch.Tensor, device: torch.device, produce: Callable[[], torch.Tensor]) -> Deferred:
        return Deferred(like.shape, like.dtype, device, produce, like.stride())


def forbid_raw_access(tensor: torch.Tensor) -> None:
    """C++'s `data_ptr()` on a tensor with no storage then raises. torch has no such switch for the const accessor."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def refuse_edit(what: str) -> NoReturn:
    raise Refusal(
        f"{what} would change a temporary copy of a sharded weight, and be lost. A model that edits its "
        "own weights needs them whole: keep zero_stage below 3, with no offloading."
    )


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def unreadable(shape: Sequence[int], dtype: torch.dtype, device: torch.device, message: str) -> Deferred:
    """A stand-in that has metadata, and raises `message` when its values are used."""

    def refuse() -> NoReturn:
        raise RuntimeError(message)

    return Deferred(shape, dtype, device, refuse)


def leaves_of(tensor: torch.Tensor) -> list[Deferred]:
    """The deferred tensors that `tensor` is a view or copy of, and whose sources `realize` would call."""
    if not isinstance(tensor, Deferred) or tensor.kept is not None:
        return []
    return [leaf for each in tensor.inputs for leaf in leaves_of(each)] if tensor.inputs else [tensor]


def realize(tensor: torch.Tensor) -> torch.Tensor:
    return realize(tensor.produce()) if isinstance(tensor, Deferred) else tensor
