"""The part of a whole tensor that one rank holds, in terms that any other layout can read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import index
from typing import Any, NamedTuple

import torch

from colo_plugin.tensor.layout import Spans, cut_block, paste_block, span_length


class Extent(NamedTuple):
    """Elements `start` to `stop` of a block, once that is flattened."""

    block: tuple[Spans, ...]
    start: int
    stop: int

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Extent:
        block = tuple(tuple((index(start), index(stop)) for start, stop in spans) for spans in entry["block"])
        return cls(block, index(entry["start"]), index(entry["stop"]))

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        if self.start == self.stop:
            return whole.new_empty(0)
        return cut_block(whole, self.block).reshape(-1)[self.start : self.stop]


def covers(shape: Sequence[int], extents: Iterable[Extent]) -> bool:
    """Whether each block is there without a gap, and the blocks reach every index. They cut dim 0 and one other."""
    ranges = defaultdict(list)
    for extent in extents:
        ranges[extent.block].append((extent.start, extent.stop))
    if not all(_reach(parts) == math.prod(map(span_length, block)) for block, parts in ranges.items()):
        return False
    if math.prod(shape) == 0:
        return True
    if not ranges or not _spans_whole(shape, list(ranges)):
        return False
    # Experts are cut over ep along dim 0, and each rank's are then cut over tp.
    by_rows = defaultdict(list)
    for block in ranges:
        by_rows[block[:1]].append(block[1:])
    return all(_spans_whole(shape[1:], blocks) for blocks in by_rows.values())


def _spans_whole(shape: Sequence[int], blocks: Sequence[tuple[Spans, ...]]) -> bool:
    return all(_reach([span for block in blocks for span in block[dim]]) == size for dim, size in enumerate(shape))


def _reach(spans: Iterable[tuple[int, int]]) -> int:
    """Where the spans end, or -1 if they leave a gap."""
    end = 0
    for start, stop in sorted(spans):
        if start > end:
            return -1
        end = max(end, stop)
    return end


def assemble(shape: Sequence[int], dtype: torch.dtype, parts: Iterable[tuple[Extent, torch.Tensor]]) -> torch.Tensor:
    whole = torch.empty(tuple(shape), dtype=dtype)
    for extent, values in parts:
        local = cut_block(whole, extent.block).contiguous()
        local.view(-1)[extent.start : extent.stop] = values.reshape(-1)
        if local.untyped_storage() is not whole.untyped_storage():
            paste_block(whole, extent.block, local)
    return whole
