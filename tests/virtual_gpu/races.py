"""Finds two uses of the same bytes, one of them a write or a free, that no wait puts in order."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .native import library
from .state import caller, run


@dataclass
class History:
    owner: object = None  # the stream whose pool takes the block back; pinned memory has none
    uses: dict = field(default_factory=dict)  # (stream, first byte, end byte, is a write) -> (tick, what)
    recorded: set = field(default_factory=set)  # the streams given to record_stream


histories: dict[int, History] = {}
freed_early: dict[object, list] = {}  # by the owner, whose next kernel may be given the block


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=False))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def check(history: History, clock, what: str, tensor: torch.Tensor, is_write: bool) -> None:
    low, high = byte_range(tensor)
    for (other, start, end, wrote), (tick, earlier) in list(history.uses.items()):
        if (is_write or wrote) and start < high and low < end and tick > clock.seen.get(other, 0):
            run.races[f"{what} on {clock.name} at {caller()} races with {earlier} on {other.name}"] += 1
    history.uses[clock, low, high, is_write] = (clock.seen[clock], what)


def history_of(storage: torch.UntypedStorage, streams: Sequence) -> History:
    key = storage._cdata
    if key not in histories:
        histories[key] = History()
        weakref.finalize(storage, note_free, key).atexit = False
    history = histories[key]
    if storage.device.type == "cuda" and history.owner is None:
        history.owner = streams[library.block_stream(key)]
        # The allocator hands out a block while kernels that its pool's stream was given may still use it.
        history.uses[history.owner, 0, storage.nbytes(), True] = (library.block_tick(key), "the block's last owner")
    return history


def note_use(clock, what: str, reads: Sequence, writes: Sequence, streams: Sequence) -> None:
    for stream, tick, race in freed_early.pop(clock, []):
        if tick > clock.seen.get(stream, 0):
            run.races[race] += 1
    for tensors, is_write in ((reads, False), (writes, True)):
        for tensor in tensors:
            if tensor.numel():
                check(history_of(tensor.untyped_storage(), streams), clock, what, tensor, is_write)


def note_free(key: int) -> None:
    history = histories.pop(key, None)
    if history is None or history.owner is None:
        return
    for (stream, *_), (tick, what) in history.uses.items():
        if tick > history.owner.seen.get(stream, 0) and stream not in history.recorded:
            race = f"a free at {caller()} races with {what} on {stream.name}"
            freed_early.setdefault(history.owner, []).append((stream, tick, race))
