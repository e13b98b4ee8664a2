"""Wrappers around a module's forward, in a stated order, which outlive a change of that forward.

transformers sets `forward` anew in `model.train()` to swap kernels, and scripts wrap it. Either ends up innermost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from colo_plugin.params.patches import Patches

Forward = Callable[..., Any]
Wrapper = Callable[..., Any]  # called with the next forward inwards, and then the arguments
_ATTRIBUTE = "_colo_slots"


@torch.compiler.disable(reason="ColoPlugin compiles whole layers only. Use layer.compile(), or remove fullgraph=True.")
def call_uncompiled(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A script's own compiled function breaks its graph here, since the plugin's Python has to run on every call."""
    return function(*args, **kwargs)


class Slot(IntEnum):
    """Outermost first. Within a slot, the wrapper that came last is outermost."""

    PIPELINE_STAGE = auto()
    ZERO_UNIT = auto()
    CONTEXT_PARALLEL = auto()
    OFFLOAD = auto()
    PROBE = auto()
    SEQUENCE_PARALLEL = auto()
    EXPERT_PARALLEL = auto()
    TILES = auto()
    TENSOR_PARALLEL = auto()
    COMPILE = auto()  # a compiled layer goes without the wrappers of any later slot
    FUSED = auto()


class _Entry:
    """What stands in the module's `forward`. Once something has replaced it, it only passes calls on."""

    def __init__(self, slots: Slots, inner: Forward | None) -> None:
        self.slots = slots
        self.inner = inner  # `None` is the module's own
        update_wrapper(self, inner or slots.bound_forward(), updated=())  # Trainer reads the signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        slots = self.slots
        forward = slots.chain if self is slots.entry else self.inner or slots.kernel
        if forward is None:
            return slots.class_forward(*args, **kwargs)
        if is_dynamo_compiling():
            return call_uncompiled(forward, *args, **kwargs)
        return forward(*args, **kwargs)


class Slots:
    """One module's wrappers, and the chain of calls that they form."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wrappers: list[tuple[Slot, Wrapper]] = []
        self.kernel: Forward | None = None
        self.entry: _Entry | None = None
        self.chain: Forward = self.class_forward

    @property
    def inner(self) -> Forward | None:
        """What a script or a library has put in place of the class's forward."""
        return self.entry.inner if self.entry else None

    def bound_forward(self) -> Forward:
        return type(self.module).forward.__get__(self.module)

    def class_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Looked up each time, since a script may patch the class."""
        return type(self.module).forward(self.module, *args, **kwargs)

    def update(self) -> None:
        attributes = vars(self.module)
        found = attributes.get("forward")
        if not (isinstance(found, _Entry) and found.slots is self):
            found = _Entry(self, None if found == self.bound_forward() else found)
        self.entry = attributes["forward"] = found
        self.chain = found.inner or self.kernel or self.class_forward
        for _, wrapper in sorted(self.wrappers, key=lambda pair: -pair[0]):
            self.chain = partial(wrapper, self.chain)
        if not self.wrappers and not self.kernel:
            self.entry = None
            del attributes[_ATTRIBUTE], attributes["forward"]
            if found.inner:
                attributes["forward"] = found.inner


def slots_of(module: nn.Module) -> Slots | None:
    return vars(module).get(_ATTRIBUTE)


def _ensure_slots(module: nn.Module) -> Slots:
    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = Slots(module)
    return vars(module)[_ATTRIBUTE]


def wrap_forward(module: nn.Module, slot: Slot, wrapper: Wrapper, patches: Patches) -> None:
    slots = _ensure_slots(module)
    patches.on_undo(slots.update)
    patches.set(slots, "wrappers", [*slots.wrappers, (slot, wrapper)])
    slots.update()


def replace_forward(module: nn.Module, kernel: Forward, patches: Patches) -> None:
    """Run `kernel` in place of the module's own forward."""
    slots = _ensure_slots(module)
    patches.on_undo(slots.update)
    patches.set(slots, "kernel", kernel)
    slots.update()


def restore_wrappers(modules: Iterable[nn.Module]) -> None:
    """Call it before each pass."""
    for module in modules:
        attributes = vars(module)
        if (slots := attributes.get(_ATTRIBUTE)) and attributes.get("forward") is not slots.entry:
            slots.update()


def without_wrappers(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, with the forward that it would have had without any slot."""
    attributes.pop(_ATTRIBUTE, None)
    while isinstance(entry := attributes.get("forward"), _Entry):
        del attributes["forward"]
        if entry.inner:
            attributes["forward"] = entry.inner
    return attributes
