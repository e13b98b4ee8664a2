"""Lets a unit's own code use its gathered weights as plain tensors, without pinning them or losing an edit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from colo_plugin.params.parameter import ManagedParam, Unsharded
from colo_plugin.tensor.deferred import refuse_edit
from colo_plugin.tensor.saved import Unpack, pack_as_it_is
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.trace import Unit


class Loans:
    """Knows which units are running, and what each has handed out."""

    def __init__(self, read_flat: Callable[[Chunk], torch.Tensor]) -> None:
        self.read_flat = read_flat
        self.running: dict[Unit, list[tuple[ManagedParam, torch.Tensor, int]]] = {}
        # Recomputation must do what forward did, and it may run with no boundary around it.
        self.is_lent: dict[ManagedParam, bool] = {}

    @contextmanager
    def open(self, unit: Unit, may_save_weights: bool) -> Iterator[None]:
        if unit in self.running:
            yield
            return
        # Hooks that are already there, such as gradient checkpointing's, pin nothing either, and must not be hidden.
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        packs = may_save_weights and torch.is_grad_enabled() and not has_hooks
        lent = self.running[unit] = []
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(partial(self._pack, unit), _unpack) if packs else nullcontext()
            ):
                yield
        finally:
            del self.running[unit]
        for param, values, version in lent:
            if values._version != version:
                refuse_edit(f"Editing {param.spec.name} in place")

    def allows(self, param: ManagedParam, unit: Unit, is_recomputing: bool) -> bool:
        if param.spec.dtypes.gathered != param.spec.dtypes.stored:
            return False  # most code asks only for a linear layer's dtype, which must not fetch the exact values
        if not is_recomputing:
            is_inside = unit in self.running and len(param.owners) == 1 and not _would_pin_a_cast(param)
            self.is_lent[param] = is_inside and self.is_lent.get(param, True)
        return self.is_lent.get(param, False)

    def note(self, param: ManagedParam, unit: Unit, values: torch.Tensor) -> torch.Tensor:
        if values.is_inference():  # it has no version count
            with torch.inference_mode(False):
                values = values.clone()
        if unit in self.running:
            self.running[unit].append((param, values, values._version))
        return values

    def _pack(self, unit: Unit, tensor: torch.Tensor) -> Unpack:
        """A view of a gathered chunk is saved as its position, and gathered again in backward."""
        if type(tensor) in (torch.Tensor, Unsharded) and tensor.layout == torch.strided:
            for chunk in unit.chunks:
                flat = chunk.weights.whole
                if flat is not None and tensor.untyped_storage() is flat.untyped_storage():
                    position = (tensor.shape, tensor.stride(), tensor.storage_offset())
                    return partial(self._view_again, chunk, tensor.dtype, position)
        return pack_as_it_is(tensor)

    def _view_again(self, chunk: Chunk, dtype: torch.dtype, position: Any) -> torch.Tensor:
        return self.read_flat(chunk).view(dtype).as_strided(*position)


def _would_pin_a_cast(param: ManagedParam) -> bool:
    """Autocast's copy is not a view of the chunk, so autograd would save every layer's. A `Deferred` casts lazily."""
    kind = param.context.device.type
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    is_saved_here = hooks is not None and hooks[1] is _unpack
    return is_saved_here and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != param.dtype


def _unpack(packed: Unpack) -> torch.Tensor:
    return packed()
