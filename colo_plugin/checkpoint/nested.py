"""Optimizer state that holds tensors inside lists, tuples and dicts, as Shampoo's preconditioners are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from colo_plugin.checkpoint.files import CheckpointError


def map_tensors_in(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors_in(each, function) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors_in(each, function) for each in value)
    return value


def to_json(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Its tensors are added to `tensors`, under names that start with `path`."""
    if isinstance(value, int | float | str | None):
        return value
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        tensors[path] = value
        return {"tensor": path}
    for kind in (list, tuple, dict):
        if isinstance(value, kind):  # a subclass, such as a shape, comes back as the plain kind
            items = value.items() if isinstance(value, dict) else value
            return {kind.__name__: [to_json(each, f"{path}/{index}", tensors) for index, each in enumerate(items)]}
    raise CheckpointError(
        f"The optimizer's state {path} is a {type(value).__name__}, and a checkpoint holds only plain tensors, "
        "numbers, text, and lists, tuples and dicts of them. Set save_only_model=True, or use another optimizer."
    )


def from_json(entry: Any, tensor_at: Callable[[str], torch.Tensor]) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((kind, content),) = entry.items()
    if kind == "tensor":
        return tensor_at(content)
    return {"list": list, "tuple": tuple, "dict": dict}[kind](from_json(each, tensor_at) for each in content)
