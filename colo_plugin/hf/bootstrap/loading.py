"""Makes `from_pretrained` leave weights in their files, so that each rank later reads only its own slices."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from colo_plugin.tensor.on_disk import OnDisk


def patch(core_model_loading: Any) -> None:
    load = core_model_loading._materialize_copy

    @functools.wraps(load)
    def leave_on_disk(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        if isinstance(tensor, torch.Tensor) or torch.device(device or "cpu").type != "cpu":
            return load(tensor, device, dtype)
        mapped = tensor[...]
        is_large = mapped.dim() > 1 and mapped.is_floating_point()
        return OnDisk.of(mapped, dtype or mapped.dtype) if is_large else mapped.to(dtype or mapped.dtype, copy=True)

    core_model_loading._materialize_copy = leave_on_disk


@contextmanager
def lazy_loading() -> Iterator[None]:
    """Inside this block, `from_pretrained` reads no large weight. A launch with a `colo:` section needs no block."""
    from transformers import core_model_loading

    before = core_model_loading._materialize_copy
    patch(core_model_loading)
    try:
        yield
    finally:
        core_model_loading._materialize_copy = before
