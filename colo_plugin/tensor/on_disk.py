"""A weight that stays in its memory-mapped file until something needs its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor.operations import METADATA, operation_name

_NEEDS_NO_VALUES = (METADATA | {"grad", "detach"}) - {"set", "data_ptr"}


class OnDisk(Deferred):
    """Casts and merges stay pending. A parameter that a script computes with or edits becomes an ordinary one."""

    mapped: torch.Tensor | None = None  # the file's own tensor, if at most a cast is pending

    @classmethod
    def of(cls, mapped: torch.Tensor, dtype: torch.dtype) -> OnDisk:
        tensor = cls(mapped.shape, dtype, mapped.device, lambda: mapped.to(dtype))
        tensor.mapped = mapped
        return tensor

    @classmethod
    def derive(cls, like: torch.Tensor, device: torch.device, produce: Callable[[], torch.Tensor]) -> Deferred:
        return cls(like.shape, like.dtype, device, produce, like.stride())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self._stand_in(self.produce().clone()))

    def _stand_in(self, value: torch.Tensor) -> torch.Tensor:
        return torch.nn.Parameter(value, self.requires_grad) if isinstance(self, torch.nn.Parameter) else value

    def load(self) -> None:
        """Turn into a plain tensor in place, so that modules and optimizers that hold this object keep working."""
        loaded = self._stand_in(self.produce())
        own = ("produce", "mapped", "is_private_copy", "_is_param")
        vars(loaded).update({key: value for key, value in vars(self).items() if key not in own})
        torch.utils.swap_tensors(self, loaded)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        sets_flag = name == "set" and func.__self__.__name__ != "data"  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            if name not in _NEEDS_NO_VALUES and not sets_flag:
                for tensor in tree_leaves((args, kwargs)):
                    if isinstance(tensor, OnDisk) and isinstance(tensor, torch.nn.Parameter):
                        tensor.load()
            result = func(*args, **(kwargs or {}))
        if name in ("detach", "contiguous") and isinstance(result, OnDisk):
            result.mapped = args[0].mapped
        return result


def cheapest_view(tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor`, perhaps in the file's dtype, so that a slice reads only its own bytes."""
    if isinstance(tensor, OnDisk) and tensor.mapped is not None and tensor.mapped.itemsize <= tensor.itemsize:
        return tensor.mapped
    return realize(tensor).detach()
