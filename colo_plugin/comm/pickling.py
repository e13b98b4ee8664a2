"""Pickles a batch for another rank."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        is_plain = value.layout == torch.strided and not value.is_nested
        if value.is_cuda or (is_plain and value.untyped_storage().nbytes() > value.nbytes):
            own = value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
            return own.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def pickled(batch: Any) -> bytes:
    """Its tensors load on the CPU. Plain pickling names the sender's GPU, and takes a view's whole storage."""
    _Pickler(file := io.BytesIO()).dump(batch)
    return file.getvalue()
