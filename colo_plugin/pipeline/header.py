"""Describes a nest of tensors, so that the receiver can allocate it. It travels as the bytes of a JSON text."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from colo_plugin.config import Refusal


@dataclass(frozen=True)
class Header:
    """The shapes and dtypes of a payload's tensors, the lists, tuples and dicts around them, and any plain values."""

    text: str

    @classmethod
    def of(cls, payload: Any) -> Header:
        return cls(json.dumps(_describe(payload)))

    def allocate(self, device: torch.device) -> Any:
        """A payload like the one described, with empty tensors."""
        return _allocate(json.loads(self.text), device)


def tensors_of(payload: Any) -> list[torch.Tensor]:
    if isinstance(payload, torch.Tensor):
        return [payload]
    items = payload.values() if type(payload) is dict else payload if type(payload) in (list, tuple) else ()
    return [tensor for item in items for tensor in tensors_of(item)]


def _describe(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return ["tensor", list(value.shape), str(value.dtype).removeprefix("torch.")]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_describe(item) for item in value]]
    if type(value) is dict:
        return ["dict", [_describe(item) for item in value.values()], list(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return ["plain", value]
    raise Refusal(f"A layer hands on a {type(value).__name__}, which cannot travel between pipeline stages.")


def _allocate(description: list[Any], device: torch.device) -> Any:
    kind, content, *more = description
    if kind == "tensor":
        return torch.empty(content, dtype=getattr(torch, more[0]), device=device)
    if kind == "plain":
        return content
    items = [_allocate(item, device) for item in content]
    if kind == "dict":
        return dict(zip(more[0], items, strict=True))
    return tuple(items) if kind == "tuple" else items
