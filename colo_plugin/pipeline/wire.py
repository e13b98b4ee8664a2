"""Describes a nest of tensors as JSON, so that the receiver can allocate it and put it together again."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch

from colo_plugin.comm.group import Pending
from colo_plugin.config import Refusal
from colo_plugin.pipeline.p2p import P2P

Form = Any


def describe(value: Any, tensors: list[torch.Tensor]) -> Form:
    """The form of `value`. Its tensors are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ["tensor", list(value.shape), str(value.dtype).removeprefix("torch."), value.requires_grad]
    if type(value) in (list, tuple):
        return [type(value).__name__, [describe(item, tensors) for item in value]]
    if type(value) is dict:
        return ["dict", [describe(item, tensors) for item in value.values()], list(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return ["plain", value]
    raise Refusal(f"A layer hands on a {type(value).__name__}, which cannot travel between pipeline stages.")


def allocate(form: Form, device: torch.device) -> list[tuple[torch.Tensor, bool]]:
    """An empty tensor for each one in `form`, and whether it needs a gradient."""
    if form[0] == "tensor":
        return [(torch.empty(form[1], dtype=getattr(torch, form[2]), device=device), form[3])]
    return [] if form[0] == "plain" else [entry for item in form[1] for entry in allocate(item, device)]


def assemble(form: Form, tensors: Iterator[torch.Tensor]) -> Any:
    if form[0] in ("tensor", "plain"):
        return next(tensors) if form[0] == "tensor" else form[1]
    items = [assemble(item, tensors) for item in form[1]]
    return (
        dict(zip(form[2], items, strict=True)) if form[0] == "dict" else tuple(items) if form[0] == "tuple" else items
    )


def send_form(host: P2P, form: Form, stage: int) -> Pending:
    data = torch.frombuffer(bytearray(json.dumps(form).encode()), dtype=torch.uint8)
    return host.start([([torch.tensor([len(data)]), data], stage)], [])


def receive_form(host: P2P, stage: int) -> Form:
    length = torch.zeros(1, dtype=torch.int64)
    host.start([], [([length], stage)]).wait()
    data = torch.empty(int(length), dtype=torch.uint8)
    host.start([], [([data], stage)]).wait()
    return json.loads(bytes(data.tolist()))
