"""How a 4-bit weight of bitsandbytes is held so that it can be sharded. Pure arithmetic, shared with the planner.

bitsandbytes has one flat tensor of codes, with its scales beside it in a `QuantState`. Here the same bytes are frozen
uint8 matrices, each a parameter of the layer, so they are split, gathered and offloaded like any other:

    weight          a row for each output, and two codes a byte
    weight_scales   a row for each output, and a scale for each group of inputs: a byte if nested, or else a float32
    weight_nested   if the scales are quantized too: their table, their offset and their own scales, in float32
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from colo_plugin.tensor.layout import Shard, Spans

CODES, SCALES, NESTED = "weight", "weight_scales", "weight_nested"
FORMAT = "_colo_four_bit"  # an attribute of a layer whose weight is held in this way, or is planned to be
NESTED_BLOCK_SIZE = 256  # scales for each scale of theirs
TABLE_LENGTH = 256


@dataclass(frozen=True)
class FourBitFormat:
    """All about one quantized matrix but its values. The defaults are QLoRA's."""

    shape: torch.Size  # (out, in)
    dtype: torch.dtype  # before it was quantized
    quant_type: str = "nf4"
    block_size: int = 64
    is_nested: bool = True

    @property
    def group_size(self) -> int:
        """Blocks run on from row to row. So many inputs always lie in one row and one block, and so have one scale."""
        return math.gcd(self.block_size, self.shape[1])

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.shape.numel() / self.block_size)

    @property
    def bytes_a_group(self) -> dict[str, int]:
        """For the parts that follow the matrix's rows and columns."""
        return {CODES: self.group_size // 2, SCALES: 1 if self.is_nested else 4}

    @property
    def part_shapes(self) -> dict[str, torch.Size]:
        num_groups = self.shape[1] // self.group_size
        shapes = {part: torch.Size([self.shape[0], num_groups * size]) for part, size in self.bytes_a_group.items()}
        if self.is_nested:
            shapes[NESTED] = torch.Size([TABLE_LENGTH + 1 + math.ceil(self.num_blocks / NESTED_BLOCK_SIZE), 4])
        return shapes

    def groups_around(self, columns: Spans) -> tuple[int, int]:
        """A rank that computes with these inputs holds these groups, and so may share one with its neighbour."""
        first = min(start for start, _ in columns)
        last = max(stop for _, stop in columns)
        return first // self.group_size, math.ceil(last / self.group_size)

    def part_split(self, part: str, split: Shard | None) -> Shard | None:
        """How a part is cut when the matrix is cut by `split`."""
        if split is None or part == NESTED:
            return None
        if split.dim == 0:
            return split
        assert split.spans is not None
        held = [self.groups_around(columns) for columns in split.spans]
        # Ranks may list the same span, but not spans that overlap in part.
        cuts = sorted({cut for groups in held for cut in groups})
        size = self.bytes_a_group[part]
        spans = [
            tuple((start * size, stop * size) for start, stop in pairwise(cuts) if first <= start and stop <= last)
            for first, last in held
        ]
        return Shard(1, tuple(spans))


def is_bnb_linear(module: nn.Module) -> bool:
    """A `Linear4bit` that computes as bitsandbytes wrote it."""
    forward = type(module).forward
    return (getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)) == (
        "bitsandbytes.nn.modules",
        "Linear4bit.forward",
    )


def format_of(module: Any) -> FourBitFormat | None:
    """`None` for all but a 4-bit linear layer. It reads no values."""
    if FORMAT in vars(module):
        return vars(module)[FORMAT]
    if not is_bnb_linear(module):
        return None
    weight = module.weight
    state = vars(weight).get("quant_state")
    dtype = state.dtype if state is not None else vars(weight).get("unquantized_dtype", weight.dtype)
    shape = torch.Size([module.out_features, module.in_features])
    return FourBitFormat(shape, dtype, weight.quant_type, weight.blocksize, weight.compress_statistics)
