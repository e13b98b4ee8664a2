"""When a row goes through the MLP in tiles, and how long they are. The engine and the planner both read it."""

from __future__ import annotations

SMALLEST_TILE = 1024  # tokens; shorter products waste a GPU
_NUM_WIDE_TENSORS = 6  # the gate, the up projection and their product, each with its gradient
_UNTILED_SHARE = 8  # those may take an eighth of the device
_TILE_SHARE = 32


def mlp_tile_length(num_tokens: int, width: int, itemsize: int, device_bytes: int) -> int:
    """How many of a rank's tokens go through an MLP at a time: `num_tokens`, unless they are many.

    `width` is the MLP's inner size over tp, and `itemsize` that of the compute dtype.
    """
    token_bytes = _NUM_WIDE_TENSORS * max(width, 1) * itemsize
    if num_tokens <= max(device_bytes // _UNTILED_SHARE // token_bytes, SMALLEST_TILE):
        return num_tokens
    longest = max(device_bytes // _TILE_SHARE // token_bytes, SMALLEST_TILE)
    num_tiles = -(-num_tokens // longest)
    return -(-num_tokens // num_tiles)
