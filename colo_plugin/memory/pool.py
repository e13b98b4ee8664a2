"""Reuses large host buffers, as CUDA's allocator does on a GPU."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import torch

SMALLEST_BLOCK = 2**18


def _new_block(nbytes: int) -> mmap.mmap:
    block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # where there are huge pages, they save nearly all the page faults
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


class BufferPool:
    """A fresh block costs a page fault every 4 KiB, and blocks freed among activations fragment malloc's heap.

    A block comes back when the last view of its tensor dies, so nothing can be overwritten while in use.
    """

    def __init__(self) -> None:
        self.free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        if nbytes < SMALLEST_BLOCK:
            return torch.empty(numel, dtype=dtype)
        blocks = self.free[nbytes]
        block = blocks.pop() if blocks else _new_block(nbytes)
        tensor = torch.frombuffer(block, dtype=dtype)
        weakref.finalize(tensor.untyped_storage(), blocks.append, block).atexit = False
        return tensor
