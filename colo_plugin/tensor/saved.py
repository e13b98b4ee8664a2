"""What saved-tensor hooks owe autograd, which leaves the check for edits in place to them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

Unpack = Callable[[], torch.Tensor]


def require_unedited(shape: torch.Size, was_edited: bool) -> None:
    if was_edited:
        raise RuntimeError(
            f"A {tuple(shape)} tensor needed for gradient computation has been modified by an inplace operation."
        )


def pack_as_it_is(tensor: torch.Tensor) -> Unpack:
    return partial(_unchanged, tensor.detach(), tensor._version)


def _unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    require_unedited(tensor.shape, tensor._version != version)
    return tensor
