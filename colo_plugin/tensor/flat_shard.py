"""The ColoTensor of a parameter under ZeRO-3, offloading or a pipeline: whole in shape, over this rank's true share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.tensor.colo_tensor import ColoParameter, ColoTensor, only_lends_dtype
from colo_plugin.tensor.deferred import Deferred, forbid_raw_access
from colo_plugin.tensor.layout import TensorLayout, common_boxes, whole_block
from colo_plugin.tensor.operations import ELEMENTWISE, METADATA, is_in_place, operation_name
from colo_plugin.tensor.transfer import drop_borrowed, take

_NEEDS_NO_VALUES = (METADATA | {"grad"}) - {"data_ptr"}


@dataclass(frozen=True)
class Share:
    """Elements `start` to `stop` of the flattened block that `layout` gives this rank."""

    layout: TensorLayout
    start: int
    stop: int
    is_owner: bool  # of the ranks that hold these elements, exactly one is
    world: Group
    device: torch.device  # where the world's collectives run
    description: str = field(compare=False)  # for errors


class FlatShard(ColoTensor):
    """Elementwise operations work on the share, with no communication. No other passes for the whole."""

    share: Share
    read: Callable[[], torch.Tensor]
    is_model_data: bool  # the values are the engine's own, which has master weights and copies to keep equal

    def __new__(
        cls,
        share: Share,
        read: Callable[[], torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool = False,
        is_model_data: bool = True,
    ) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, share.layout.shape, dtype=dtype, device=device, requires_grad=requires_grad
        )
        forbid_raw_access(tensor)
        tensor.placed = share.layout
        tensor.share = share
        tensor.read = read
        tensor.is_model_data = is_model_data
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def to_local(self) -> torch.Tensor:
        """This rank's elements, flat, wherever they lie. Empty on a rank that holds none."""
        if self.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(torch.zeros((), requires_grad=True), self.read(), self.share)
        return self.read()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.read().untyped_storage()

    def _as_block(self) -> ColoTensor:
        """Every rank calls it."""
        share, layout = self.share, self.placed
        whole = torch.zeros(layout.shape, dtype=self.dtype, device=share.device)
        if share.is_owner:
            block = whole.new_zeros(layout.local_shape(world_rank()))
            block.view(-1)[share.start : share.stop].copy_(self.read())
            if not layout.is_whole:
                drop_borrowed(block, layout)
            for here, there in common_boxes(layout.block(world_rank()), whole_block(layout.shape)):
                whole[there] = block[here]
        share.world.all_reduce(whole).wait()
        block = take(whole, layout)
        if self.requires_grad and torch.is_grad_enabled():
            block = _NoGradient.apply(torch.zeros((), requires_grad=True), block, share)
        return ColoTensor.wrap(block, layout)

    def set_dist_spec(self, dist_attr: Any) -> NoReturn:
        _refuse("set_dist_spec", self.share)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ColoTensor({self.read()}, whole={self.placed.shape}, elements={self.share.start}:{self.share.stop})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._derive(self.read().clone()))

    def _derive(self, local: torch.Tensor) -> FlatShard:
        values = local.detach()
        return FlatShard(self.share, lambda: values, local.dtype, local.device, local.requires_grad, False)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        sets_data = name == "set" and func.__self__.__name__ == "data" and args[1] is not args[0]  # type: ignore[attr-defined]
        if name in _NEEDS_NO_VALUES and not sets_data:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        first = next(x for x in tensors if isinstance(x, FlatShard))
        if name == "format":
            return repr(first)
        if name in ("data", "detach"):
            return FlatShard(first.share, first.read, first.dtype, first.device, False, first.is_model_data)
        lines_up = all(x.share == first.share if isinstance(x, FlatShard) else not x.dim() for x in tensors)
        is_indexing = name == "where" and len(tensors) == 1
        if sets_data:
            _refuse("Assigning .data", first.share)
        if name not in ELEMENTWISE or not lines_up or is_indexing or only_lends_dtype(name, args):
            # Whatever needs only the shape, dtype or device still works.
            args, kwargs = tree_map_only(FlatShard, lambda x: x._without_values(name), (args, kwargs))
            return func(*args, **kwargs)
        target = kwargs.get("out", tensors[0] if is_in_place(func) or kwargs.get("inplace") else None)
        if target is not None and getattr(target, "is_model_data", True):
            _refuse(f"{name} in place", first.share)
        return first._on_share(func, args, kwargs)

    def _without_values(self, operation: str) -> Deferred:
        return Deferred(self.shape, self.dtype, self.device, partial(_refuse, operation, self.share))

    def _on_share(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        mine = self.to_local()
        args, kwargs = tree_map_only(
            FlatShard, lambda x: mine if x is self else x.to_local().to(mine.device), (args, kwargs)
        )
        result = func(*args, **kwargs)
        return self if result is mine else self._derive(result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(str(func), next(x for x in tree_leaves((args, kwargs)) if isinstance(x, FlatShard)).share)


class FlatShardParameter(FlatShard, ColoParameter):
    """What `model.parameters()` gives for a weight that is on the device only while its layer runs, or never."""


def _refuse(operation: str, share: Share) -> NoReturn:
    raise RuntimeError(
        f"{operation} needs the whole tensor, but {share.description}. Call to_local() to read this rank's share, or "
        "on every rank redistribute(distspec.replicate()), or colo_plugin.gather_model(model) for a plain model."
    )


class _NoGradient(torch.autograd.Function):
    """A loss that is built from the share would otherwise train nothing, in silence."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, values: torch.Tensor, share: Share) -> torch.Tensor:
        ctx.share = share
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> NoReturn:
        raise RuntimeError(f"{ctx.share.description}, so only its use inside the model's forward has a gradient.")
