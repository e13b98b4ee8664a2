"""Finds out whether an optimizer gives the same update on pieces of a parameter as on the whole.

Comparing numbers would miss what starts at some size or threshold. So the optimizer's operations are recorded, at the
parameter's real shape and at a tiny flat one. They must all be pointwise, and the same in both.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from colo_plugin.engine.optimizer_calls import groups_of, marks_of, parts_of
from colo_plugin.engine.optimizer_twin import make_twin, refuse_collective
from colo_plugin.tensor.flat_shard import whole_shape

KNOWN_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adadelta,
    optim.Adagrad, optim.ASGD, optim.Rprop,
)  # fmt: skip
_NUM_STEPS = 2  # the first makes the state
_MOVES = frozenset([
    "alias", "clone", "copy", "detach", "_to_copy", "fill", "zero", "lift_fresh",
    "empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like", "new_zeros",
])  # fmt: skip
_FUSED = frozenset(["_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"])


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = None if name in ("max", "min") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _FUSED or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _flattened(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _has_elements(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.dim() for value in _flattened(values))


class OnlyElementwise(TorchDispatchMode):
    """Records the operations on tensors other than scalars, and raises at one that is not elementwise."""

    def __init__(self, optimizer: optim.Optimizer, is_strict: bool = True, is_trial: bool = False) -> None:
        super().__init__()
        self.is_strict = is_strict
        self.is_trial = is_trial
        self.name = type(optimizer).__name__
        self.operations: list[tuple[Any, ...]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """An optimizer's compiled functions run eagerly meanwhile, or their operations could not be seen."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [*args, *kwargs.values()]
        if self.is_trial:
            refuse_collective(func)
        name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        is_allowed = name in _MOVES or _is_pointwise(name) or not self.is_strict
        if is_allowed or not _has_elements(inputs):
            result = func(*args, **kwargs)
            if not _has_elements([*inputs, result]):
                return result
            if is_allowed:
                given = inputs if name in _MOVES else _flattened(inputs)  # their lists are shapes
                self.operations.append((name, *(each for each in given if isinstance(each, int | float | torch.dtype))))
                return result
        raise RuntimeError(
            f"{self.name} was elementwise in its first steps, so it was given shards, but now it calls {func}, which "
            "would give another result on whole weights. Use zero_stage=0 with no tp, pp or ep."
        )


def elementwise_among(optimizer: optim.Optimizer, parameters: Sequence[torch.Tensor]) -> set[torch.Tensor]:
    """Those of `parameters` that it is known or shown to update element by element."""
    if type(optimizer) in KNOWN_ELEMENTWISE:
        return set(parameters)
    group_of = {parameter: id(group) for group in groups_of(optimizer) for parameter in group["params"]}
    parts = parts_of(optimizer)
    names = _names_in_groups(optimizer)
    verdicts: dict[Hashable, bool] = {}
    found = set()
    for parameter in parameters:
        states = (part.state.get(parameter, {}) for part in parts)
        flags = [(key, value) for state in states for key, value in state.items() if isinstance(value, bool | str)]
        name = names.get(parameter)
        kind = (group_of[parameter], name, whole_shape(parameter), *marks_of(parameter).items(), *flags)
        if kind not in verdicts:
            verdicts[kind] = _is_elementwise(optimizer, parameter)
        if verdicts[kind]:
            found.add(parameter)
    return found


def _names_in_groups(optimizer: optim.Optimizer) -> dict[torch.Tensor, str]:
    """An optimizer that was given names may choose its rule by them."""
    named = (zip(group.get("param_names", ()), group["params"], strict=False) for group in optimizer.param_groups)
    return {parameter: name for pairs in named for name, parameter in pairs}


def _is_elementwise(optimizer: optim.Optimizer, parameter: torch.Tensor) -> bool:
    piece = torch.ones(3, device="cpu")
    whole = torch.nn.Parameter(torch.empty(whole_shape(parameter), device="meta"))
    vars(whole).update(marks_of(parameter))
    try:
        on_piece = _operations(optimizer, parameter, piece)
        # With no arithmetic to be seen, a kernel of its own does the work, and must not get a tensor with no memory.
        return any(name not in _MOVES for name, *_ in on_piece) and on_piece == _operations(optimizer, parameter, whole)
    except Exception:  # it also fails if it needs a matrix, a closure, or the values
        return False


def _operations(optimizer: optim.Optimizer, parameter: torch.Tensor, probe: torch.Tensor) -> list[tuple[Any, ...]]:
    twin = make_twin(optimizer, {parameter: [probe]})
    recorder = OnlyElementwise(optimizer, is_trial=True)
    for _ in range(_NUM_STEPS):
        probe.grad = torch.ones_like(probe)
        with recorder.watching():
            twin.step()
    entries = (value for part in parts_of(twin) for value in part.state.get(probe, {}).values())
    if any(_has_elements(tree_leaves(value)) for value in entries if not isinstance(value, torch.Tensor)):
        raise RuntimeError("A checkpoint can cut anew only the tensors that are entries of the state themselves.")
    return recorder.operations
