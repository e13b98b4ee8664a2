"""Compares two ways to run a block. Half precision's rounding would hide a small fault, so it uses float32."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Prober

TOLERANCE = 1e-4
COARSE_TOLERANCE = 2e-2  # for kernels that take half precision only


def is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    return got.shape == want.shape and bool((got.float() - want.float()).norm() <= tolerance * want.float().norm())


def fresh(value: Any, upcasts: bool) -> Any:
    """A block's argument, copied, since the block may change it in place."""
    if type(value) in (tuple, list):
        return type(value)(fresh(item, upcasts) for item in value)
    if hasattr(value, "get_seq_length"):  # a KV cache, such as that of prefix tuning
        return copy.deepcopy(value)
    if not isinstance(value, torch.Tensor):
        return value
    is_half = value.is_floating_point() and value.itemsize < 4
    return value.float() if upcasts and is_half else value.clone()


@contextmanager
def in_float32(block: nn.Module, prober: Prober) -> Iterator[None]:
    """The block's weights and buffers read as float32, and neither autocast nor TF32 rounds them."""
    context = prober.context
    with Patches() as patches, context.using(upcasts=True), torch.autocast(context.device.type, enabled=False):
        for owner, name, value in prober.structure.float32_kernels:
            patches.set(owner, name, value)
        for module in block.modules():
            patches.set(module, "_buffers", {name: fresh(b, upcasts=True) for name, b in module._buffers.items()})
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul):
            if (precision := backend.fp32_precision) in ("tf32", "bf16"):
                patches.on_undo(partial(setattr, backend, "fp32_precision", precision))
                backend.fp32_precision = "ieee"
        yield
