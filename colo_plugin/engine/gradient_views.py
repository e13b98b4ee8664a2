"""A parameter's `.grad`, as a script reads and assigns it. Nothing here runs unless the script does either."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.engine.gradient_hooks import GradientHooks
from colo_plugin.params.adoption import share_of
from colo_plugin.params.differentiation import differentiate
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.public import NATIVE
from colo_plugin.tensor.flat_shard import FlatShard, Values, elements_for, whole_shape
from colo_plugin.tensor.share import Share
from colo_plugin.zero.param_slice import ParamSlice
from colo_plugin.zero.store import ParamStore

Assign = Callable[[torch.Tensor], torch.Tensor]


class Source(Protocol):
    """The job's `Gradients`."""

    store: ParamStore
    mesh: ParallelMesh
    hooks: GradientHooks
    params: list[ManagedParam]
    touched: set[ManagedParam] | None
    assigned: dict[ManagedParam, torch.Tensor]
    lent: set[ManagedParam]
    stepped: set[ManagedParam]
    zeroed: set[ManagedParam]
    hides_scale: bool

    def reveal(self) -> None: ...

    def finish(self) -> None: ...

    def include(self, param: ManagedParam) -> None: ...

    def reduced(self, param_slice: ParamSlice) -> torch.Tensor | None: ...

    def zero(self, params: Iterable[ManagedParam], set_to_none: bool = True) -> None: ...


def is_sliced(param: ManagedParam) -> bool:
    """Whether its gradient and optimizer state are ColoTensors."""
    return param.is_sharded or param.spec.zero_stage > 0


def slice_share(param: ManagedParam, param_slice: ParamSlice | None, mesh: ParallelMesh) -> Share:
    start, stop = (param_slice.start, param_slice.stop) if param_slice else (0, 0)
    return share_of(param, mesh, start, stop, param.spec.shard_axes)


def over_slice(param: ManagedParam, share: Share, values: torch.Tensor, on_assign: Assign) -> torch.Tensor:
    """What a script sees of a sharded tensor with one value for each element of this rank's slice."""

    def on_write(is_certain: bool) -> None:
        param.was_edited |= is_certain

    tensor = FlatShard(share, Values(lambda: values.view(-1), on_write), param.shape, values.dtype, share.device)
    tensor.on_assign = on_assign
    return tensor


class WholeGradient(torch.Tensor):
    """A plain view of a gradient, but for `.data`: assigning torch's own would change only this object."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    on_assign: Assign

    @classmethod
    def of(cls, values: torch.Tensor, on_assign: Assign) -> WholeGradient:
        tensor = torch.Tensor._make_subclass(cls, values)
        tensor.on_assign = on_assign
        return tensor

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        NATIVE["data"].__set__(self, self.on_assign(value))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


class GradientViews:
    """Between microbatches, a sharded gradient is first reduced, which takes every rank."""

    def __init__(self, gradients: Source) -> None:
        self.gradients = gradients
        self.store = gradients.store

    def read(self, param: ManagedParam) -> torch.Tensor | None:
        gradients, store = self.gradients, self.gradients.store
        if param in gradients.hooks.visible:
            return gradients.hooks.visible[param]
        if gradients.touched is None:
            if not param.spec.is_trainable or not (store.has_gradients or param in gradients.zeroed):
                return None
            is_local = gradients.mesh.replica.size == 1 and not is_sliced(param) and store.is_unreduced(param)
            is_as_stock = not (gradients.hooks.holds(param) or param in gradients.zeroed or gradients.hides_scale)
            if is_local and is_as_stock:
                gradients.lent.add(param)
                own = store.unreduced_gradient(param)  # this replica's, as under DDP
                return None if own is None else WholeGradient.of(own, partial(self._replace, param))
            self._finish(param)
        if param not in (gradients.touched or ()):
            return None
        gradients.reveal()
        gradients.lent.add(param)
        param_slice = store.slice_of(param)
        values = gradients.reduced(param_slice) if param_slice else None
        if values is None:
            values = torch.empty(0, dtype=param.spec.dtypes.reduced, device=param.context.device)
        if not is_sliced(param):
            return WholeGradient.of(values, partial(self._replace, param))
        return over_slice(param, slice_share(param, param_slice, gradients.mesh), values, partial(self._replace, param))

    def _replace(self, param: ManagedParam, grad: torch.Tensor) -> torch.Tensor:
        self.assign(param, grad)
        view = self.read(param)
        assert view is not None
        return view

    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        return differentiate(self.gradients.params, *args, **kwargs)

    def _finish(self, param: ManagedParam) -> None:
        state = param.context.state
        if param.context.is_running or state.is_backward or state.is_scheduled:
            raise RuntimeError(
                f"The gradient of {param.spec.name} is on its way between ranks during a pass. Use .grad after "
                "backward, or in a hook from this parameter's register_post_accumulate_grad_hook."
            )
        self.gradients.finish()

    def assign(self, param: ManagedParam, grad: torch.Tensor | None) -> None:
        gradients = self.gradients
        if grad is not None and (whole_shape(grad) != param.spec.shape or not grad.is_floating_point()):
            raise RuntimeError(
                f"The .grad of {param.spec.name} must be a whole floating-point tensor of shape "
                f"{tuple(param.spec.shape)}, not a {grad.dtype} one of {whole_shape(grad)}."
            )
        if param in gradients.hooks.visible:
            gradients.hooks.visible[param] = grad
            return
        param.was_edited |= is_sliced(param) and (grad is not None or param in (gradients.touched or ()))
        if grad is None:
            gradients.zero([param])
            return
        if not param.spec.is_trainable:
            param.thaw()
        if gradients.touched is None:
            self._finish(param)
        gradients.reveal()
        gradients.include(param)
        gradients.stepped.discard(param)
        param_slice = gradients.store.slice_of(param)
        values = elements_for(slice_share(param, param_slice, gradients.mesh), grad.detach())
        if param_slice:
            like = gradients.store.gradient_of(param_slice)
            assert like is not None
            # A sliced one is copied, since a view would keep the whole tensor alive.
            gradients.assigned[param] = values.to(like, copy=is_sliced(param)).contiguous().view(like.shape)
