"""Takes the 4-bit weights of bitsandbytes apart into their parts, and puts them together again, bit for bit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from colo_plugin.params.four_bit import (
    CODES,
    FORMAT,
    NESTED,
    NESTED_BLOCK_SIZE,
    SCALES,
    TABLE_LENGTH,
    FourBitFormat,
    format_of,
    is_bnb_linear,
)
from colo_plugin.params.public import exchange
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.on_disk import OnDisk

Parts = Mapping[str, torch.Tensor]


def parts_of(codes: torch.Tensor, state: Any, format: FourBitFormat) -> Parts:
    """`state` is the codes' `QuantState`."""
    num_groups = format.shape.numel() // format.group_size
    scales = state.absmax if format.is_nested else state.absmax.float()
    scales = scales.repeat_interleave(format.block_size // format.group_size)[:num_groups]
    parts = {CODES: codes, SCALES: scales}
    if format.is_nested:
        parts[NESTED] = torch.cat([state.state2.code, state.offset.reshape(1), state.state2.absmax]).float()
    return {name: parts[name].reshape(-1).view(torch.uint8).view(shape) for name, shape in format.part_shapes.items()}


def nested_statistics(nested: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The scales' table, their offset, and their own scales."""
    values = nested.view(-1).view(torch.float32)
    return values[:TABLE_LENGTH], values[TABLE_LENGTH], values[TABLE_LENGTH + 1 :]


def quant_state_of(parts: Parts, format: FourBitFormat) -> Any:
    """It does not read the codes."""
    from bitsandbytes.functional import QuantState, get_4bit_type

    scales = parts[SCALES].reshape(-1)
    scales = scales if format.is_nested else scales.view(torch.float32)
    absmax = scales[:: format.block_size // format.group_size].clone()
    offset = state2 = None
    if format.is_nested:
        table, offset, outer = (values.clone() for values in nested_statistics(parts[NESTED]))
        state2 = QuantState(outer, code=table, blocksize=NESTED_BLOCK_SIZE, dtype=torch.float32)
    table = get_4bit_type(format.quant_type, device=absmax.device)
    return QuantState(absmax, format.shape, table, format.block_size, format.quant_type, format.dtype, offset, state2)


def as_params4bit(module: Any, parts: Parts) -> nn.Parameter:
    """The weight of `module` as bitsandbytes has it, from whole parts."""
    from bitsandbytes.nn import Params4bit

    format = vars(module)[FORMAT]
    return Params4bit(
        parts[CODES].reshape(-1).view(module.quant_storage).view(-1, 1),
        quant_state=quant_state_of(parts, format),
        blocksize=format.block_size,
        compress_statistics=format.is_nested,
        quant_type=format.quant_type,
        quant_storage=module.quant_storage,
        bnb_quantized=True,
    )


def take_apart(root: nn.Module, device: torch.device) -> None:
    """A weight that is still in its file stays there. It is quantized on `device` when its first part is read."""
    for module in root.modules():
        if is_bnb_linear(module) and FORMAT not in vars(module):
            _take_layer_apart(module, device)


def _take_layer_apart(module: Any, device: torch.device) -> None:
    weight = module.weight
    is_in_file = isinstance(weight, Deferred)
    if not is_in_file:
        if not weight.bnb_quantized:
            weight.to(device)  # which quantizes it in place
        module.state_dict()  # which undoes the repacking that evaluation on some CPUs does
    format = format_of(module)
    assert format is not None
    if is_in_file:
        parts = _postponed_parts(weight.file, partial(weight.quantize, device), format)
    else:
        parts = parts_of(weight.data, weight.quant_state, format)
    parameters = {name: nn.Parameter(part, requires_grad=False) for name, part in parts.items()}
    exchange(weight, parameters.pop(CODES))  # an optimizer may hold this object
    module._parameters.update(parameters)
    module.quant_state = None
    setattr(module, FORMAT, format)


def _postponed_parts(file: OnDisk, quantize: Callable[[], Any], format: FourBitFormat) -> Parts:
    @cache  # until all its parts are stored, which they are one after the other
    def make() -> Parts:
        weight = quantize()
        return parts_of(weight.data, weight.quant_state, format)

    def read(name: str) -> torch.Tensor:
        return make()[name].cpu()

    return {name: file.computed(shape, torch.uint8, partial(read, name)) for name, shape in format.part_shapes.items()}


def put_together(root: nn.Module) -> None:
    """Undoes `take_apart`, once the parts are whole and plain again."""
    module: Any
    for module in root.modules():
        if FORMAT in vars(module):
            parts = {name: module._parameters[name].detach() for name in vars(module)[FORMAT].part_shapes}
            exchange(module.weight, as_params4bit(module, parts))
            module.quant_state = module.weight.quant_state
            for name in parts.keys() - {CODES}:
                del module._parameters[name]
            delattr(module, FORMAT)
