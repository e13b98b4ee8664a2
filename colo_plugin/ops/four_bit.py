"""A linear layer on a 4-bit weight, which is dequantized for each product and never kept."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.linear import LocalLinear, compute_dtype
from colo_plugin.params.four_bit import CODES, FORMAT, NESTED, NESTED_BLOCK_SIZE, SCALES, FourBitFormat
from colo_plugin.params.four_bit_parts import nested_statistics
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor.layout import Spans, cut_block, span_length, whole_block

_SMALLEST_BLOCK = 64  # that every kernel of bitsandbytes takes


class Dequantizer:
    """For the block of a matrix with these rows and columns, from the parts that a rank holds for it."""

    def __init__(self, format: FourBitFormat, rows: Spans, columns: Spans, device: torch.device) -> None:
        self.format = format
        self.rows = rows
        self.device = device
        self.groups = format.groups_around(columns)
        first, last = (group * format.group_size for group in self.groups)
        self.shape = torch.Size([span_length(rows), last - first])
        self.columns = tuple((start - first, stop - first) for start, stop in columns)

    def __call__(self, read: Callable[[str], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        format = self.format
        scales = self._scales(read)
        if format.group_size >= _SMALLEST_BLOCK:
            values = self._decode(read(CODES), scales, format.group_size, dtype)
        else:
            ones = scales.new_ones(-(-self.shape.numel() // _SMALLEST_BLOCK))
            unscaled = self._decode(read(CODES), ones, _SMALLEST_BLOCK, torch.float32)
            values = unscaled.view(-1, format.group_size).mul_(scales[:, None]).view(self.shape).to(dtype)
        return cut_block(values, [((0, len(values)),), self.columns])

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor, block_size: int, dtype: torch.dtype) -> torch.Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales, self.shape, blocksize=block_size, quant_type=self.format.quant_type, dtype=dtype)
        return dequantize_4bit(codes.view(-1, 1), state)

    def _scales(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """In float32, one for each group."""
        from bitsandbytes.functional import dequantize_blockwise

        format, stored = self.format, read(SCALES).view(-1)
        if not format.is_nested:
            return stored.view(torch.float32)
        table, offset, outer = nested_statistics(read(NESTED))
        if self.shape == format.shape and format.group_size == format.block_size:
            return dequantize_blockwise(stored, absmax=outer, code=table, blocksize=NESTED_BLOCK_SIZE).add_(offset)
        row_starts, groups = self._positions
        groups_a_scale = NESTED_BLOCK_SIZE * format.block_size // format.group_size
        outer_index = (row_starts + groups).view(-1).floor_divide_(groups_a_scale)
        return table.index_select(0, stored.int()).mul_(outer.index_select(0, outer_index)).add_(offset)

    @cached_property
    def _positions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Their sum is each group's place in the whole matrix."""
        count = partial(torch.arange, dtype=torch.int32, device=self.device)
        rows = torch.cat([count(start, stop) for start, stop in self.rows])
        return rows[:, None] * (self.format.shape[1] // self.format.group_size), count(*self.groups)


class FourBitLinear(LocalLinear):
    """As `Linear4bit` does, it multiplies in the layer's compute dtype, and answers in the dtype of its input."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.parts = params_of(module)
        self.compute_dtype: torch.dtype | None = module.compute_dtype
        context, split = self.param.context, self.param.spec.matrix_split
        format = vars(module)[FORMAT]
        block = list(whole_block(format.shape))
        if split is not None and split.spans is not None:
            block[split.dim] = split.spans[context.tp.index]
        self.dequantize = Dequantizer(format, block[0], block[1], context.device)

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        return self.dequantize(lambda part: self.parts[part].local(), dtype)

    def product_dtype(self, input: torch.Tensor) -> torch.dtype:
        if torch.is_autocast_enabled(input.device.type) or self.param.context.state.upcasts:
            return compute_dtype(input)
        return self.compute_dtype or input.dtype

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return super().__call__(input).to(input.dtype)


def read_dequantized(module: nn.Module, param: ManagedParam) -> torch.Tensor:
    """What model code gets for the layer's `weight`, as DoRA's does: the whole matrix, if an operation needs it."""
    parts = params_of(module)
    if param is not parts[CODES]:
        return param.read()
    format, context = vars(module)[FORMAT], param.context
    dtype = torch.float32 if context.state.upcasts else format.dtype
    rows, columns = whole_block(format.shape)
    dequantize = Dequantizer(format, rows, columns, context.device)

    def produce() -> torch.Tensor:
        if param.storage is None:
            return torch.full(format.shape, context.note_absent(param.spec.name), dtype=dtype, device=context.device)
        return dequantize(lambda part: realize(parts[part].read_deferred()).contiguous(), dtype)

    return Deferred(format.shape, dtype, context.device, produce)
