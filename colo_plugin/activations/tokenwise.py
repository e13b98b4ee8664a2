"""Shows that a block treats each token by itself, at any length.

Its forward runs on a stand-in that has no values and no shape, and allows only operations within a token. So the block
cannot have branched on the length, and any other operation fails the trace.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.ops.fused.probing import call_stand_in
from colo_plugin.params.slots import slots_of
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor.operations import operation_name

_ELEMENTWISE = {
    "add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "pow", "square", "exp", "erf", "clamp",
    "clip", "tanh", "sigmoid", "silu", "gelu", "relu", "leaky_relu", "mish", "softplus", "dropout", "to", "float",
    "type_as", "contiguous",
}  # fmt: skip
_FACTS = (torch.Tensor.dtype.__get__, torch.Tensor.device.__get__)  # type: ignore[attr-defined]
_alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
_keeping: WeakSet[nn.Module] = WeakSet()  # not traced again, since each trace leaves a stand-in with the script


class _Tokens(torch.Tensor):
    """Any number of tokens, with their features in the last dim."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if func in _FACTS:
            return super().__torch_function__(func, types, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if all(isinstance(tensor, cls) or not tensor.dim() for tensor in tensors):
            if name in _ELEMENTWISE or (name == "getitem" and _slices_features(args[1])):
                return _tokens()
            if name == "chunk" and (args[2] if len(args) > 2 else kwargs.get("dim")) == -1:
                return tuple(_tokens() for _ in range(args[1] if len(args) > 1 else kwargs["chunks"]))
        raise NotImplementedError(f"{name} may mix tokens, or depend on their number")


def _tokens() -> torch.Tensor:
    tokens = torch.empty(0, device="cpu").as_subclass(_Tokens)
    _alive[id(tokens)] = tokens
    return tokens


def _slices_features(index: Any) -> bool:
    return isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis and isinstance(index[1], slice)


class _Projection:
    """Stands for a linear layer."""

    def __init__(self) -> None:
        self.weight = torch.empty((), device="cpu")  # T5 asks for its dtype

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return x


def _has_class_forward(module: nn.Module) -> bool:
    slots = slots_of(module)
    found = slots.inner if slots else vars(module).get("forward")
    return found is None or getattr(found, "__func__", None) is type(module).forward


def _stand_in(module: nn.Module, structure: ModelStructure, is_training: bool) -> Callable[..., Any]:
    # Some variants of LoRA, such as the activated one, go by a token's position.
    if module in structure.linears or (module in structure.adapted and not getattr(module, "lora_variant", None)):
        return _Projection()
    children = {name: child and _stand_in(child, structure, is_training) for name, child in module._modules.items()}
    return partial(call_stand_in, module, {"_modules": children, "training": is_training})


def is_tokenwise(block: nn.Module, structure: ModelStructure) -> bool:
    """Whether `block(x)` is. Its own weights and buffers are out of the trace's reach, so it may read none."""
    if block in _keeping or not all(map(_has_class_forward, block.modules())):
        return False
    earlier = set(_alive)
    is_shown = _trace(block, structure)
    if is_shown and set(_alive) - earlier:  # it keeps a value, of which the script would see only the last tile
        _keeping.add(block)
        return False
    return is_shown


def _trace(block: nn.Module, structure: ModelStructure) -> bool:
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        try:
            outputs = [_stand_in(block, structure, is_training)(_tokens()) for is_training in (True, False)]
        except Exception:  # a model's own code may raise anything
            return False
        draws_for_whole_row = not torch.equal(before, torch.get_rng_state())
    return not draws_for_whole_row and all(isinstance(output, _Tokens) for output in outputs)
