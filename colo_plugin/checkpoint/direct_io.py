"""Writes that bypass the page cache. Filling it costs more CPU time than all the rest of a background save."""

from __future__ import annotations

import errno
import fcntl
import os

import torch

ALIGNMENT = 4096  # of the address, the length and the file's offset


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def append(descriptor: int, data: torch.Tensor, is_direct: bool) -> None:
    """`data` holds bytes. It goes through the cache after all if it is not aligned, or if the file system insists."""
    view, start = data.numpy().data, os.lseek(descriptor, 0, os.SEEK_CUR)
    if is_direct and not any(number % ALIGNMENT for number in (data.data_ptr(), len(view), start)):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
            return _write_all(descriptor, view)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            os.lseek(descriptor, start, os.SEEK_SET)
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    _write_all(descriptor, view)
