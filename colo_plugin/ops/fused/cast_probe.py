"""Finds the norms whose float32 result is only ever cast to autocast's dtype. Their kernel can write that dtype."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Failure, Prober
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor.operations import METADATA, operation_name

_CASTS = (torch.Tensor.to, functional.linear)


class _Traced(torch.Tensor):
    """A norm's result, which notes the dtype that each use of it casts it to, or `None` for any other use."""

    uses: set[torch.dtype | None]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) or operation_name(func) not in METADATA:
                for leaf in tree_leaves((args, kwargs)):
                    if isinstance(leaf, cls):
                        leaf.uses.add(result.dtype if func in _CASTS else None)
        return result


def _trace(uses: set[torch.dtype | None], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    if type(result) is not torch.Tensor or result.dtype != torch.float32:
        uses.add(None)
        return result
    traced = result.as_subclass(_Traced)
    traced.uses = uses
    return traced


def only_cast(norms: Collection[nn.Module], prober: Prober) -> list[nn.Module]:
    """Every rank calls it."""
    uses: dict[nn.Module, set[torch.dtype | None]] = {norm: set() for norm in norms}
    with Patches() as patches:
        for norm in norms:
            wrap_forward(norm, Slot.PROBE, partial(_trace, uses[norm]), patches)
        if isinstance(prober.run(is_training=True, with_graph=True), Failure):
            return []
    return [norm for norm in norms if uses[norm] == {prober.autocast_dtype}]
