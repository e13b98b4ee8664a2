"""Keeps the bytes of a memory-mapped weights file as they were loaded, or says that they are gone.

A file that is replaced or deleted stays mapped. One that is written in place would change under its tensors, so this
process takes a read lease: the kernel then holds the writer back while the mapping moves to a temporary copy. Leases
need a local file that the user owns. Without one, a change shows in the file's size and time, and is refused.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from colo_plugin.config import refuse

_POLL_SECONDS = 0.1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000


class SourceFile:
    """One mapping of a file. It lives, with a descriptor, for as long as a weight may still be read from it."""

    def __init__(self, path: Path, addresses: range, offset: int, mapped: torch.Tensor) -> None:
        self.path = path
        self.addresses = addresses
        self.offset = offset
        self.mapped = mapped  # keeps the addresses from being used for something else
        self.file = path.open("rb")
        self.stamp = self._stamp()
        self.is_leased = _take_lease(self.file)
        self.is_copied = False
        weakref.finalize(self, _close, self.file, os.getpid()).atexit = False  # the thread may still poll it

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = os.fstat(self.file.fileno())
        except OSError:  # on NFS, once another machine has replaced the file
            return None
        return status.st_size, status.st_mtime_ns

    def _lease_holds(self) -> bool:
        return self.is_leased and fcntl.fcntl(self.file, fcntl.F_GETLEASE) == fcntl.F_RDLCK

    def check(self) -> None:
        with _lock:
            if self.is_copied or self._stamp() == self.stamp or self._lease_holds():
                return
        refuse([
            f"{self.path} was overwritten after from_pretrained and before its weights were read, so the weights that "
            "were loaded are gone. Load the model again, and write new files under another name."
        ])  # fmt: skip

    def make_way_for_a_writer(self) -> None:
        if not self.is_leased or self._lease_holds():
            return
        with suppress(OSError), tempfile.TemporaryFile() as copy:  # with no room for it, `check` refuses
            shutil.copyfileobj(self.file, copy)
            copy.flush()
            if self._stamp() == self.stamp:  # the kernel holds a writer back for 45 seconds only
                self.is_copied = _map_over(self.addresses, copy, self.offset)
        self.is_leased = False
        _end_lease(self.file)


def _take_lease(file: IO[bytes]) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # it is ignored, where SIGIO would end the process
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _end_lease(file: IO[bytes]) -> None:
    with suppress(OSError):  # there was none
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _close(file: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # forked children share the lease, so closing would not end it
        _end_lease(file)
    file.close()


def _map_over(addresses: range, file: IO[bytes], offset: int) -> bool:
    """In one step, so that even a tensor that is being read sees the same bytes. Python's mmap takes no address."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    return call(addresses.start, len(addresses), access, flags, file.fileno(), offset) == addresses.start


_lock = threading.Lock()  # transformers loads in several threads
_files: weakref.WeakSet[SourceFile] = weakref.WeakSet()
_is_watching = False


def _watch() -> None:
    global _is_watching
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            if not _serve_writers():
                _is_watching = False
                return


def _serve_writers() -> bool:
    """Returns whether any lease is left."""
    for file in list(_files):
        file.make_way_for_a_writer()
    return any(file.is_leased for file in _files)


def _forget_leases() -> None:
    """In a forked child, which has no thread to answer for them."""
    global _lock, _is_watching
    _lock, _is_watching = threading.Lock(), False
    for file in _files:
        file.is_leased = False


os.register_at_fork(after_in_child=_forget_leases)


def source_file_of(mapped: torch.Tensor) -> SourceFile | None:
    """`None` for a tensor in ordinary memory, or in a file that is deleted already."""
    global _is_watching
    address = mapped.data_ptr()
    with _lock:
        file = next((file for file in _files if address in file.addresses), None) or _find(mapped)
        if file is not None:
            _files.add(file)
            if file.is_leased and not _is_watching:
                _is_watching = True
                threading.Thread(target=_watch, daemon=True, name="colo-source-files").start()
    return file


def _find(mapped: torch.Tensor) -> SourceFile | None:
    """safetensors does not say which file a tensor came from."""
    address = mapped.data_ptr()
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, _, offset, _, inode, *name = line.split(maxsplit=5)
            addresses = range(*(int(end, 16) for end in span.split(b"-")))
            if address in addresses and int(inode):
                return SourceFile(Path(os.fsdecode(name[0])), addresses, int(offset, 16), mapped)
    return None
