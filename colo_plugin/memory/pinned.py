"""Pinned host memory of the exact size. torch's own allocator rounds up to a power of two, and never gives back."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref

import torch

from colo_plugin.config import format_bytes

SMALLEST_REGISTERED = 2**18  # bytes; below it, rounding wastes little and registering is slow
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_NEVER_FREED: list[torch.UntypedStorage] = []


def pinned_empty(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Unpinning waits for the device, so it is for buffers that last."""
    nbytes = numel * dtype.itemsize
    if nbytes < SMALLEST_REGISTERED:
        return torch.empty(numel, dtype=dtype, pin_memory=True)
    # Whole pages are pinned, and none may be pinned twice. `is_pinned` asks about the storage's first byte.
    length = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = torch.empty(length + mmap.PAGESIZE, dtype=torch.uint8, device="cpu").untyped_storage()
    start = -block.data_ptr() % mmap.PAGESIZE
    pages = block[start : start + length]
    if error := int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), length, _PORTABLE)):
        raise RuntimeError(
            f"CUDA could not pin {format_bytes(length)} of host memory (error {error}). Free host memory, raise the "
            "limit on locked memory, offload less, or turn off async_save."
        )
    _set_inherited(pages.data_ptr(), length, False)
    weakref.finalize(pages, _unpin, pages.data_ptr(), length, os.getpid(), block).atexit = False
    return torch.empty(0, dtype=dtype, device="cpu").set_(pages, 0, (numel,), (1,))


def _set_inherited(address: int, length: int, is_inherited: bool) -> None:
    """A fork, such as a data loader's, would copy every pinned page, or leave the GPU reading the child's."""
    if sys.platform == "linux":
        advice = mmap.MADV_DOFORK if is_inherited else mmap.MADV_DONTFORK
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def _unpin(address: int, length: int, process: int, block: torch.UntypedStorage) -> None:
    """`block` lives until this has run."""
    if os.getpid() != process:  # a data loader's worker has no CUDA, and malloc must not reuse pages that it lacks
        _NEVER_FREED.append(block)
        return
    torch.cuda.synchronize()  # a copy may still be reading it
    torch.cuda.cudart().cudaHostUnregister(address)
    _set_inherited(address, length, True)
