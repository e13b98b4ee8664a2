"""The 4-bit kernels of bitsandbytes: its own for the CPU, charged as any other kernel is."""

import functools

import torch

from . import kernels

NAMES = ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise", "gemm_4bit")


@functools.cache
def install() -> None:
    """Call it in a rank, since it imports bitsandbytes."""
    import bitsandbytes  # noqa: F401

    library = torch.library.Library("bitsandbytes", "IMPL")
    for name in NAMES:
        op = getattr(torch.ops.bitsandbytes, name).default
        library.impl(op, functools.partial(kernels.kernel, op), "CUDA", allow_override=True)
    kernels.libraries.append(library)
