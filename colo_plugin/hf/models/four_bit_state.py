"""A 4-bit layer's entries in a saved `state_dict`, which are those of bitsandbytes and not the plugin's parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from colo_plugin.checkpoint.files import CheckpointError
from colo_plugin.hf.models.whole_weights import State
from colo_plugin.params.four_bit import CODES, FORMAT, SCALES
from colo_plugin.params.four_bit_parts import quant_state_of
from colo_plugin.tensor.deferred import realize


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if FORMAT in vars(module):
            yield f"{name}.".lstrip("."), module


def as_bitsandbytes(model: nn.Module, state: State) -> State:
    """From a whole state. Only the scales are read now."""
    state = dict(state)
    for prefix, layer in _layers(model):
        if prefix + SCALES not in state:
            continue
        format = vars(layer)[FORMAT]
        statistics = {part: realize(state.pop(prefix + part)) for part in format.part_shapes if part != CODES}
        state[prefix + CODES] = state[prefix + CODES].view(-1).view(layer.quant_storage).view(-1, 1)
        for key, value in quant_state_of(statistics, format).as_dict(packed=True).items():
            state[f"{prefix}{CODES}.{key}"] = value
    return state


def without_four_bit(model: nn.Module, state: State) -> State:
    """In either form. Training never changes those weights, so a checkpoint's are not read."""
    starts = tuple(prefix + CODES for prefix, _ in _layers(model))
    return {key: value for key, value in state.items() if not key.startswith(starts)}


def refuse_parts(state: State) -> None:
    """Nothing else could read them."""
    if any(name.endswith(SCALES) and tensor.dtype == torch.uint8 for name, tensor in state.items()):
        raise CheckpointError(
            "A sharded 4-bit base can be saved only by save_model, or by the library's own save_pretrained with its "
            "default options. Use one of them, save the adapter alone, or call colo_plugin.gather_model(model) first."
        )
