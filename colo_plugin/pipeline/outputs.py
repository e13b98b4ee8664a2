"""Copies the last stage's output object, of whatever class, to the other stages. Lazy logits stay lazy."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from colo_plugin.comm.group import Group
from colo_plugin.params.pass_state import PassContext
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor.operations import METADATA, operation_name

# Given a tensor's place in the output, its copy, and on the last stage the original, it puts the copy in a graph.
Attach = Callable[[int, torch.Tensor, torch.Tensor | None], torch.Tensor]
_NEEDS_NO_VALUES = METADATA - {"data_ptr", "set", "register_hook", "retain_grad"}


class _Outline(NamedTuple):
    place: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_lazy: bool
    needs_grad: bool


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[torch.Tensor] = []
        self.places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        place = self.places.setdefault(id(value), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(value)
        return place, tuple(value.shape), value.dtype, isinstance(value, Deferred), value.requires_grad


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, copy: Callable[[_Outline], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.copy = cache(copy)

    def persistent_load(self, key: Any) -> torch.Tensor:
        return self.copy(_Outline(*key))


def pack(output: Any) -> tuple[bytes, list[torch.Tensor]]:
    """The object without its tensors' values, and its distinct tensors."""
    packer = _Packer(stream := io.BytesIO())
    packer.dump(output)
    return stream.getvalue(), packer.tensors


class LazyOutput(Deferred):
    """From its first use on, it stands for one real tensor, which has its own place in the graph and may be edited."""

    __hash__ = object.__hash__

    def __setitem__(self, index: Any, value: Any) -> None:
        self.source()[index] = value

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(func) in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(LazyOutput, lambda lazy: lazy.source(), (args, kwargs or {}))
        return func(*args, **kwargs)


class SharedOutput:
    """One output on its way from the last stage. Every rank of `group` makes one, and reads the same lazy logits."""

    def __init__(self, output: Any, group: Group, context: PassContext) -> None:
        self.group = group
        self.context = context
        self.num_updates = context.state.num_updates
        self.is_last = group.index == group.size - 1
        skeleton, self.originals = pack(output if self.is_last else None)
        self.skeleton, self.num_tensors = group.broadcast_object(
            (skeleton, len(self.originals)), "the last stage's output", group.size - 1
        )

    def unpack(self, attach: Attach | None = None) -> Any:
        return _Unpacker(
            self.skeleton, lambda outline: self._copy(outline, attach if outline.needs_grad else None)
        ).load()

    def _copy(self, outline: _Outline, attach: Attach | None) -> torch.Tensor:
        original = self.originals[outline.place] if self.is_last else None
        if not outline.is_lazy:
            return self._fetch(outline, original, attach)
        source = cache(partial(self._fetch, outline, original, attach))
        if attach is None:
            return Deferred(outline.shape, outline.dtype, self.context.device, source)
        # A custom autograd function takes the lazy tensor itself, so that is in the graph too.
        return attach(outline.place, LazyOutput(outline.shape, outline.dtype, self.context.device, source), original)

    def _fetch(self, outline: _Outline, original: torch.Tensor | None, attach: Attach | None) -> torch.Tensor:
        if self.num_updates != self.context.state.num_updates:
            raise RuntimeError("Logits are computed when first read. Read them before the optimizer's step.")
        if outline.is_lazy:
            self.group.require_all("reading the logits, which the last pipeline stage holds")
        if original is None:
            values = torch.empty(outline.shape, dtype=outline.dtype, device=self.context.device)
        else:
            original = realize(original)
            values = original.detach().contiguous()
        self.group.broadcast(values, self.group.size - 1)
        with torch.enable_grad():
            return attach(outline.place, values, original) if attach else values
