"""Pinned host memory of the exact size. torch's own allocator rounds up to a power of two, and never gives back."""

from __future__ import annotations

import mmap
import os
import weakref

import torch

from colo_plugin.config import format_bytes

SMALLEST_REGISTERED = 2**18  # bytes; below it, rounding wastes little and registering is slow
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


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
            f"CUDA could not pin {format_bytes(length)} of host memory for offloading (error {error}). Free host "
            "memory, raise the limit on locked memory, or offload less."
        )
    weakref.finalize(pages, _unpin, pages.data_ptr(), os.getpid(), block).atexit = False
    return torch.empty(0, dtype=dtype, device="cpu").set_(pages, 0, (numel,), (1,))


def _unpin(address: int, process: int, block: torch.UntypedStorage) -> None:
    """`block` lives until this has run."""
    if os.getpid() == process:  # a data loader's worker has no CUDA
        torch.cuda.synchronize()  # a copy may still be reading it
        torch.cuda.cudart().cudaHostUnregister(address)
