"""Gives freed host memory back to the system."""

import ctypes
import sys

# glibc keeps freed blocks of up to 32 MiB for itself, so a model that was sharded would still seem to be there.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    if _trim:
        _trim(0)
