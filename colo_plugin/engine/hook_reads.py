"""Shows whole weights to a forward hook on the model, even if one rank alone has it, as with `wandb.watch`.

While such hooks run, a sharded parameter's `.data` is gathered when it is used, and the other tp ranks help.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.deferred import Deferred


def show_weights_to_hooks(root: nn.Module, params: Sequence[ManagedParam], patches: Patches) -> None:
    """Call it before the model's calls become passes of the engine, so that this runs inside them."""
    if sharded := [param for param in params if param.is_sharded]:
        patches.wrap(root, "_call_impl", partial(_call, root, sharded))


def _call(root: nn.Module, params: list[ManagedParam], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = params[0].context.state
    if state.is_probing or state.unhooked is root:
        return call(*args, **kwargs)
    with Patches() as patches:
        if root._forward_hooks:
            patches.on_undo(root.register_forward_hook(partial(_show, params, patches), prepend=True).remove)
        try:
            output = call(*args, **kwargs)
        except Exception:
            if params[0].data_in_hook:  # a hook raised, maybe on dummy values that a pipeline goes on from
                _serve(params, None)
            raise
    _serve(params, None)
    return output


def _show(params: list[ManagedParam], patches: Patches, *_: Any) -> None:
    is_over = []
    patches.on_undo(lambda: is_over.append(True))

    def whole(param: ManagedParam) -> torch.Tensor:
        if is_over:
            raise RuntimeError(f"A forward hook kept {param.spec.name} to read later. Read it inside the hook.")
        if param.storage is None:
            return torch.full(param.spec.shape, torch.nan if param.dtype.is_floating_point else 0, dtype=param.dtype)
        return _serve(params, param) if param.spec.split else param.local()

    for param in params:
        data = partial(Deferred, param.spec.shape, param.dtype, param.context.device, partial(whole, param))
        patches.set(param, "data_in_hook", data)


def _serve(params: list[ManagedParam], wanted: ManagedParam | None) -> Any:
    """Gather what any tp rank wants, until this one has got `wanted`, or with `None` until no rank wants anything."""
    context, mine = params[0].context, params.index(wanted) if wanted else -1
    while (number := context.tp.all_reduce_max([mine], "the weights that forward hooks read")[0]) >= 0:
        param = params[number]
        whole = context.redistribute(param.local(), param.layout, param.layout.replicated())
        if number == mine:
            return whole
    return None
