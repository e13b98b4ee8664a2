"""Shows whole weights to a forward hook on the model, even if one rank alone has it, as with `wandb.watch`.

While such hooks run, a sharded parameter's `.data` is gathered when it is used, and the other tp and ep ranks help.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.dims import STAGE_PEERS
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.transfer import transfer
from colo_plugin.zero.store import ParamStore


def show_weights_to_hooks(root: nn.Module, params: Sequence[ManagedParam], store: ParamStore, patches: Patches) -> None:
    """Call it before the model's calls become passes of the engine, so that this runs inside them."""
    if sharded := [param for param in params if param.is_sharded]:
        patches.wrap(root, "_call_impl", partial(_call, root, sharded, store))


def _call(
    root: nn.Module,
    params: list[ManagedParam],
    store: ParamStore,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = params[0].context.state
    is_unhooked = state.unhooked is root and store.mesh.ep.size == 1  # only the tp ranks have agreed on that
    if state.is_probing or is_unhooked:
        return call(*args, **kwargs)
    with Patches() as patches:
        if root._forward_hooks:
            patches.on_undo(root.register_forward_hook(partial(_show, params, store, patches), prepend=True).remove)
        try:
            output = call(*args, **kwargs)
        except Exception:
            if params[0].data_in_hook:  # a hook raised, maybe on dummy values that a pipeline goes on from
                _serve(params, store, None)
            raise
    _serve(params, store, None)
    return output


def _show(params: list[ManagedParam], store: ParamStore, patches: Patches, *_: Any) -> None:
    is_over = []
    patches.on_undo(lambda: is_over.append(True))

    def whole(param: ManagedParam) -> torch.Tensor:
        if is_over:
            raise RuntimeError(f"A forward hook kept {param.spec.name} to read later. Read it inside the hook.")
        if param.storage is None:
            return torch.full(param.spec.shape, torch.nan if param.dtype.is_floating_point else 0, dtype=param.dtype)
        return _serve(params, store, param) if param.spec.is_split else param.local()

    for param in params:
        data = partial(Deferred, param.spec.shape, param.dtype, param.context.device, partial(whole, param))
        patches.set(param, "data_in_hook", data)


def _serve(params: list[ManagedParam], store: ParamStore, wanted: ManagedParam | None) -> Any:
    """Joins every rank's all-gathers until this one has `wanted`, or with `None` until no rank needs any more."""
    mesh, about = store.mesh, "the weights that forward hooks read"
    group = mesh.group(*STAGE_PEERS) if mesh.ep.size > 1 else mesh.tp
    mine = params.index(wanted) if wanted else -1

    def barrier() -> None:
        if mesh.ep.size > 1:
            store.barrier("ep", f"agree on {about}")

    while True:
        barrier()
        if (number := group.all_reduce_max([mine], about)[0]) < 0:
            return None
        param = params[number]
        local = param.local()
        barrier()
        whole = transfer(local, param.layout, param.layout.replicated(), group if param.spec.experts else mesh.tp)
        if number == mine:
            return whole
