"""Collectives on host tensors through shared memory, for ranks on one machine.

Gloo sends such tensors through loopback sockets, which costs the ranks' own cores several times as much.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from colo_plugin.comm import deadlock
from colo_plugin.comm.deadlock import DeadlockDetector, OutOfStep

Absorb = Callable[[slice, list[torch.Tensor]], None]  # a stretch of the elements, and each rank's values for it
SHARED_MEMORY = "/dev/shm"
SPIN_SECONDS = 0.003  # waking a sleeping process takes longer than most waits
_NOTICE = struct.Struct("qq496s")  # rows, bytes and a label. A pipe passes 512 bytes in one piece.


def other_operation(mine: str, theirs: str) -> OutOfStep:
    """A decision's label is its subject, a line break, and the number of collectives since the last one."""
    (my_subject, _, my_count), (subject, _, count) = mine.rpartition("\n"), theirs.rpartition("\n")
    if subject and subject != my_subject:
        return OutOfStep(f"a peer is in {subject}")
    if subject and count != my_count:
        return OutOfStep("some of them ran a part of the model, or another collective, that the others left out")
    return OutOfStep("a peer is in another operation, or its tensor has another size")


class Window:
    """Each rank writes a block into its slot, then tells the others through a pipe, which closes if it dies.

    Blocks alternate between two slots. A rank writes a slot again only after every other rank has announced the block
    in between, and so has finished reading.
    """

    def __init__(
        self, folder: Path, size: int, index: int, slot_bytes: int, timeout: float, detector: DeadlockDetector | None
    ) -> None:
        self.folder = folder
        self.size = size
        self.index = index
        self.slot_bytes = slot_bytes
        self.timeout = timeout
        self.detector = detector
        self.peers = [peer for peer in range(size) if peer != index]
        with open(folder / "slots", "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, 2 * size * slot_bytes)  # a full disk fails here, not at a write
            self.slots = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).view(2, size, slot_bytes)
        self.inboxes: list[int] = []
        self.outboxes: list[int] = []
        for peer in self.peers:
            os.mkfifo(folder / f"{peer}-{index}")
            self.inboxes.append(self._open(f"{peer}-{index}", os.O_RDONLY))
        self.turn = 0
        self.unfinished: Callable[[], None] | None = None
        self._views: dict[tuple[int, torch.dtype], tuple[torch.Tensor, ...]] = {}

    def connect(self) -> None:
        """Call it once every rank has made its window."""
        self.outboxes = [self._open(f"{self.index}-{peer}", os.O_WRONLY) for peer in self.peers]

    def _open(self, name: str, mode: int) -> int:
        descriptor = os.open(self.folder / name, mode | os.O_NONBLOCK)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def all_reduce(self, tensor: torch.Tensor, combine: Callable[..., torch.Tensor], label: str = "") -> Window:
        """It fails unless all the ranks give the same `label`."""
        flat = tensor.data.view(-1)

        def absorb(block: slice, values: list[torch.Tensor]) -> None:
            total = combine(values[0], values[1], out=flat[block])  # in one order, so that all ranks get the same bits
            for value in values[2:]:
                combine(total, value, out=total)

        return self._trade([flat], absorb, label)

    def reduce_scatter(self, flat: torch.Tensor, out: torch.Tensor | None = None) -> Window:
        parts = flat.data.view(self.size, -1).unbind()
        mine = parts[self.index]
        result = mine if out is None else out.data

        def absorb(block: slice, values: list[torch.Tensor]) -> None:
            total = torch.add(mine[block], values[self.peers[0]], out=result[block])
            for peer in self.peers[1:]:
                total.add_(values[peer])

        return self._trade(parts, absorb)

    def all_gather(self, flat: torch.Tensor, shard: torch.Tensor | None = None) -> Window:
        parts = flat.data.view(self.size, -1).unbind()
        if shard is not None:
            parts[self.index].copy_(shard.data)

        def absorb(block: slice, values: list[torch.Tensor]) -> None:
            for peer in self.peers:
                parts[peer][block].copy_(values[peer])

        return self._trade([parts[self.index]], absorb)

    def wait(self) -> None:
        if finish := self.unfinished:
            self.unfinished = None
            finish()

    def _trade(self, rows: Sequence[torch.Tensor], absorb: Absorb, label: str = "") -> Window:
        """`rows` has one row for all the ranks, or one for each. The last block is absorbed at `wait`."""
        length, width = len(rows[0]), self.slot_bytes // rows[0].itemsize // len(rows)
        for start in range(0, length, width):
            self.wait()
            self._post(rows, slice(start, min(start + width, length)), width, absorb, label)
        return self

    def _post(self, rows: Sequence[torch.Tensor], block: slice, width: int, absorb: Absorb, label: str) -> None:
        self.turn ^= 1
        dtype, count, is_for_all = rows[0].dtype, block.stop - block.start, len(rows) == 1
        if (self.turn, dtype) not in self._views:
            self._views[self.turn, dtype] = self.slots[self.turn].view(dtype).unbind()
        slots, itemsize = self._views[self.turn, dtype], dtype.itemsize
        for row in [0] if is_for_all else self.peers:
            # Not a torch operation, or an emulated device would count the slot as its own memory.
            target = slots[self.index].data_ptr() + row * width * itemsize
            ctypes.memmove(target, rows[row].data_ptr() + block.start * itemsize, count * itemsize)
        notice = _NOTICE.pack(len(rows), rows[0].nbytes, label.encode())
        for outbox in self.outboxes:
            try:
                os.write(outbox, notice)
            except BrokenPipeError:
                raise RuntimeError("its connection closed") from None

        def finish() -> None:
            for theirs in [self._read(inbox) for inbox in self.inboxes]:
                if theirs != notice:
                    raise other_operation(label, _NOTICE.unpack(theirs)[-1].rstrip(b"\0").decode(errors="replace"))
            offset = 0 if is_for_all else self.index * width
            absorb(block, [slot[offset : offset + count] for slot in slots])

        self.unfinished = finish

    def _read(self, inbox: int) -> bytes:
        poll, sleep_at = select.poll(), time.monotonic() + SPIN_SECONDS
        poll.register(inbox, select.POLLIN)
        while not poll.poll(0) and time.monotonic() < sleep_at:
            os.sched_yield()
        while not poll.poll(min(self.timeout, deadlock.SAMPLE_SECONDS) * 1000):
            if time.monotonic() > sleep_at + self.timeout - SPIN_SECONDS:
                raise RuntimeError(f"timed out after {self.timeout:g} s")
            if self.detector:
                self.detector.check()
        if notice := os.read(inbox, _NOTICE.size):
            return notice
        raise RuntimeError("its connection closed")
