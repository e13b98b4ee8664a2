"""Makes `from_pretrained` leave weights in their files, so that each rank later reads only its own slices."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from colo_plugin.hf.bootstrap import four_bit_placement
from colo_plugin.tensor.on_disk import OnDisk

_PATCHING = threading.Lock()


def patch(core_model_loading: Any) -> None:
    load = core_model_loading._materialize_copy

    @functools.wraps(load)
    def leave_on_disk(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        if isinstance(tensor, torch.Tensor) or torch.device(device or "cpu").type != "cpu":
            return load(tensor, device, dtype)
        if "bitsandbytes.nn" in sys.modules:
            with _PATCHING:  # weights are read by several threads
                import_module("colo_plugin.hf.bootstrap.four_bit_loading").patch()
        mapped = tensor[...]
        holds_codes = mapped.dtype == torch.uint8 and mapped.shape[1:] == (1,)  # of a weight that is stored in 4 bits
        is_large = holds_codes or (mapped.dim() > 1 and mapped.is_floating_point())
        return OnDisk.of(mapped, dtype or mapped.dtype) if is_large else mapped.to(dtype or mapped.dtype, copy=True)

    core_model_loading._materialize_copy = leave_on_disk


@contextmanager
def lazy_loading() -> Iterator[None]:
    """Inside this block, `from_pretrained` reads no large weight. A launch with a `colo:` section needs no block."""
    from transformers import core_model_loading
    from transformers.quantizers import quantizer_bnb_4bit

    quantizer = quantizer_bnb_4bit.Bnb4BitHfQuantizer
    before = core_model_loading._materialize_copy, quantizer.update_device_map
    patch(core_model_loading)
    four_bit_placement.patch(quantizer_bnb_4bit)
    try:
        yield
    finally:
        core_model_loading._materialize_copy, quantizer.update_device_map = before
