"""What bitsandbytes' optimizers keep outside their groups, and their blockwise state in older checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import pad

from colo_plugin.checkpoint.extent import Extent, assemble
from colo_plugin.checkpoint.optimizer_state import HeldState
from colo_plugin.params.patches import Patches

BLOCK_SIZE = 256
Overrides = dict[torch.Tensor, dict[str, Any]]


def is_shipped_by_bnb(kind: type) -> bool:
    """Its step is known to treat each parameter by itself. A user's subclass may not, and has to be tried."""
    return kind.__module__.startswith("bitsandbytes.")


def derives_from_bnb(optimizer: torch.optim.Optimizer) -> bool:
    """It has bitsandbytes' overrides and blockwise state, as a user's subclass does too."""
    return any(kind.__module__ == "bitsandbytes.optim.optimizer" for kind in type(optimizer).__mro__)


def overrides_of(optimizer: Any) -> Overrides:
    """Each parameter's own settings, such as the 32-bit state that the Trainer asks for embeddings."""
    manager = optimizer.mng
    by_module = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    by_id = manager.pid2config | by_module
    return {
        parameter: manager.index2config.get((number, index), {}) | by_id.get(id(parameter), {})
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
    }


@contextmanager
def overriding(optimizer: Any, overrides: Overrides, stand_ins: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """bitsandbytes finds them by a parameter's id and position, and a stand-in has neither."""
    by_id = {id(stand_in): overrides.get(parameter, {}) for parameter, stand_in in stand_ins.items()}
    with Patches() as patches:
        patches.set(optimizer.mng, "pid2config", by_id)
        patches.set(optimizer.mng, "index2config", {})
        patches.set(optimizer.mng, "module_weight_config_triple", [])
        yield


def join_pieces(optimizer: Any, override: dict[str, Any], pieces: Sequence[HeldState], whole: Extent) -> HeldState:
    """In version 1, each rank may have quantized its own slice, in blocks that are not the whole tensor's."""
    shape = [spans[0][1] for spans in whole.block]
    states = [piece.elementwise | piece.other for piece in pieces]
    config = vars(optimizer.args) | override
    is_8bit = config["optim_bits"] == 8 and whole.stop >= config["min_8bit_size"]
    joined = {key: value for key, value in states[0].items() if key in ("step", "unorm_vec")}
    for number, code in (("1", "dynamic"), ("2", "udynamic")):
        if f"state{number}" not in states[0]:
            continue
        decoded = [_decode(state, number, piece.extent) for state, piece in zip(states, pieces, strict=True)]
        extents = [piece.extent for piece in pieces]
        rows = [assemble(shape, torch.float32, zip(extents, row, strict=True)) for row in zip(*decoded, strict=True)]
        values = torch.stack(rows).view(len(rows), -1)
        if is_8bit:
            if code not in optimizer.name2qmap:
                optimizer.fill_qmap()
            joined[f"qmap{number}"] = optimizer.name2qmap[code].cpu()
            values, absmax = _encode(values, joined[f"qmap{number}"])
            joined[f"absmax{number}"] = absmax.squeeze(0)
        joined[f"state{number}"] = values.reshape(len(rows), *shape).squeeze(0)
    return HeldState.sort(joined, shape, whole)


def _decode(state: dict[str, Any], number: str, extent: Extent) -> torch.Tensor:
    """A row for each moment: AdEMAMix keeps two in `state1`."""
    length = extent.stop - extent.start
    values = state[f"state{number}"].view(-1, length)
    if values.dtype != torch.uint8:
        return values
    scales = state[f"absmax{number}"].view(len(values), -1).repeat_interleave(BLOCK_SIZE, dim=1)
    return state[f"qmap{number}"][values.int()] * scales[:, :length]


def _encode(values: torch.Tensor, code: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    num_rows, length = values.shape
    blocks = pad(values, (0, -length % BLOCK_SIZE)).view(num_rows, -1, BLOCK_SIZE)
    absmax = blocks.abs().amax(dim=2, keepdim=True)
    nearest = torch.bucketize((blocks / absmax).nan_to_num(), (code[1:] + code[:-1]) / 2, out_int32=True)
    return nearest.to(torch.uint8).view(num_rows, -1)[:, :length], absmax.squeeze(2)
