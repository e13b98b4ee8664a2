"""`gathered`: all-gathers parameters into plain tensors for a `with` block, and writes edits back to the shards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.params.parameter import ManagedParam, managed_param_of
from colo_plugin.params.public import HOOK_DICTS, exchange
from colo_plugin.tensor.flat_shard import FlatShard
from colo_plugin.tensor.reductions import fingerprint
from colo_plugin.zero.store import ParamStore

_HOST = torch.device("cpu")


@contextmanager
def gathered(
    module_or_parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor], with_grads: bool = False
) -> Iterator[None]:
    """Inside it, these parameters are whole, plain tensors, and with `with_grads` so are their gradients.

    Every rank enters it. Edits are kept; if the ranks make different ones, those of the first rank that made any. The
    tensors are on the rank's device if they fit there, and otherwise on the host.
    """
    given = module_or_parameters
    parameters = given.parameters() if isinstance(given, nn.Module) else [given] if torch.is_tensor(given) else given
    by_store: dict[ParamStore, dict[ManagedParam, None]] = {}
    for parameter in parameters:
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"gathered takes a module, a parameter or parameters, not a {type(parameter).__name__}.")
        if (param := managed_param_of(parameter)) is not None:
            by_store.setdefault(param.gradients.store, {})[param] = None  # type: ignore[union-attr]
        elif isinstance(parameter, FlatShard):
            raise TypeError("gathered takes the parameters themselves. For their gradients, pass with_grads=True.")
    with ExitStack() as stack:
        for store, params in by_store.items():
            stack.enter_context(_lending(store, list(params), with_grads))
        yield


@contextmanager
def _lending(store: ParamStore, params: list[ManagedParam], with_grads: bool) -> Iterator[None]:
    context, mesh = store.context, store.mesh
    if context.is_running or context.state.is_backward or context.state.is_scheduled:
        raise RuntimeError(
            "gathered() cannot be entered during a forward or backward pass, or inside a pipeline's step. Use it "
            "between them; a module's own forward already sees whole weights."
        )
    group = mesh.world
    device = _choose_device(store, params, with_grads, group)
    loans: list[_Loan] = []
    try:
        with torch.no_grad(), torch.inference_mode(False), store.device.on_host():
            loans.extend(_Loan(store, param, device, with_grads) for param in params)
        yield
    except BaseException:
        with torch.no_grad():
            for loan in loans:
                loan.end()
        raise
    with torch.no_grad(), store.device.on_host():
        try:
            _share_edits(loans, group)
        finally:
            for loan in loans:
                loan.end()


def _choose_device(store: ParamStore, params: list[ManagedParam], with_grads: bool, group: Group) -> torch.device:
    needed = sum(
        param.spec.shape.numel() * (param.spec.dtypes.stored.itemsize + 4 * with_grads)
        for param in params
        if param.is_sharded
    )
    # Half of the room stays free for what the script computes from them.
    is_too_big = 2 * needed > store.device.capacity - store.device.used()
    return _HOST if group.any(is_too_big, "gathered()") else store.context.device


def _share_edits(loans: list[_Loan], group: Group) -> None:
    nearness = group.size - group.index  # its maximum names the first rank
    flags = [nearness * is_changed for loan in loans for is_changed in loan.changes()]
    flags = group.all_reduce_max(flags, "the end of gathered()")
    for loan, first_weight, first_grad in zip(loans, flags[::2], flags[1::2], strict=True):
        public, spec = loan.param.public, loan.param.spec
        if not _is_same_kind(public, loan.param):
            raise RuntimeError(
                f"{spec.name} cannot change its shape or dtype inside gathered(). Do that before the model is "
                "prepared, or after colo_plugin.gather_model(model)."
            )
        if first_weight:
            public.data = _broadcast(public.detach(), group, group.size - first_weight, loan.param)
        if first_grad:
            source = group.size - first_grad
            loan.is_grad_changed = True
            if not group.broadcast_object(public.grad is None, "whether a gradient was dropped", source):
                grad = torch.empty_like(public) if public.grad is None else public.grad
                loan.new_grad = _broadcast(grad.to(spec.dtypes.reduced), group, source, loan.param)


def _is_same_kind(tensor: torch.Tensor, param: ManagedParam) -> bool:
    return tensor.shape == param.spec.shape and tensor.dtype == param.spec.dtypes.stored


def _broadcast(tensor: torch.Tensor, group: Group, source: int, param: ManagedParam) -> torch.Tensor:
    return group.broadcast(tensor.to(param.context.device).contiguous(), source).to(tensor.device)


class _Loan:
    """One parameter object, turned into a plain one until `end`."""

    def __init__(self, store: ParamStore, param: ManagedParam, device: torch.device, with_grads: bool) -> None:
        self.store = store
        self.param = param
        self.new_grad: torch.Tensor | None = None
        self.is_grad_changed = False
        public = param.public
        grad = public.grad if with_grads else None
        whole = public.whole().to(device, copy=True) if isinstance(public, FlatShard) else public.detach()
        self.other = nn.Parameter(whole, public.requires_grad)
        if grad is not None:
            grad = grad.whole() if isinstance(grad, FlatShard) else grad
            self.other.grad = grad.to(whole.device, whole.dtype, copy=True)
        if public.requires_grad:
            self.other.register_hook(_refuse_gradient)
        self.fingerprints = (fingerprint(whole), fingerprint(self.other.grad))
        exchange(public, self.other)
        store.weights.lent.add(param)

    def changes(self) -> tuple[bool, bool]:
        public = self.param.public
        return fingerprint(public) != self.fingerprints[0], fingerprint(public.grad) != self.fingerprints[1]

    def end(self) -> None:
        param, public = self.param, self.param.public
        self.store.weights.lent.discard(param)
        exchange(public, self.other)
        public.requires_grad_(self.other.requires_grad)
        for hooks, name in zip((param.hooks, param.post_accumulate_hooks), HOOK_DICTS, strict=True):
            added = getattr(self.other, name) or {}
            hooks.update({key: hook for key, hook in added.items() if hook is not _refuse_gradient})
        if _is_same_kind(self.other, param):
            self.store.weights.take_in(param, self.other.detach())
        if self.is_grad_changed:
            public.grad = self.new_grad


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError("A weight inside gathered() is a copy, so its gradient would be lost. Call backward outside.")
