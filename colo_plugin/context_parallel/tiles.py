"""Cuts a long row's attention into tiles, none of which needs a mask that grows with the square of the length."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

SHORTEST_UNMASKED = 128  # queries; shorter documents share a masked tile, which saves launches


class Pattern(Enum):
    CAUSAL = auto()  # a document: the queries are the keys, and each sees those up to itself
    FULL = auto()
    MASKED = auto()


class Tile(NamedTuple):
    queries: slice
    keys: slice
    pattern: Pattern


def plan_tiles(first: np.ndarray, last: np.ndarray, num_keys: int, height: int, needs_masks: bool) -> list[Tile]:
    """Query `i` sees no key outside `first[i]` to `last[i]`, and unless it `needs_masks`, all the keys inside.

    A masked tile has at most `height` queries. The tiles cover the queries in order.
    """
    tiles: list[Tile] = []
    done = 0
    for tile in [] if needs_masks else _unmasked(first, last):
        tiles += _masked(first, last, range(done, tile.queries.start), num_keys, height)
        tiles.append(tile)
        done = tile.queries.stop
    return tiles + _masked(first, last, range(done, len(first)), num_keys, height)


def _unmasked(first: np.ndarray, last: np.ndarray) -> list[Tile]:
    found = []
    edges = [0, *(np.flatnonzero(np.diff(first)) + 1).tolist(), len(first)]
    for index in np.flatnonzero(np.diff(edges) >= SHORTEST_UNMASKED):
        start, stop = edges[index], edges[index + 1]
        key = int(first[start])
        if start < key < stop:  # after padding on the left
            start = key
        if key == start and (length := _leading(last[start:stop] == np.arange(start, stop))) >= SHORTEST_UNMASKED:
            found.append(Tile(slice(start, start + length), slice(start, start + length), Pattern.CAUSAL))
            start += length
        # Padding after a document sees all of it, as does each token of an encoder.
        if stop - start >= SHORTEST_UNMASKED and key <= last[start] and (last[start:stop] == last[start]).all():
            found.append(Tile(slice(start, stop), slice(key, int(last[start]) + 1), Pattern.FULL))
    return found


def _leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _masked(first: np.ndarray, last: np.ndarray, queries: range, num_keys: int, height: int) -> list[Tile]:
    tiles = []
    for start in queries[::height]:
        rows = slice(start, min(start + height, queries.stop))
        # Eager attention gives a query that sees nothing the mean of all the values.
        is_blind = (first[rows] > last[rows]).any()
        keys = slice(0, num_keys) if is_blind else slice(int(first[rows].min()), int(last[rows].max()) + 1)
        tiles.append(Tile(rows, keys, Pattern.MASKED))
    return tiles
