"""Which part of a corpus each reader streams. A reader is one data-loader worker of one replica."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

_GOLDEN = (5**0.5 - 1) / 2
_SLACK = 0.02  # of a reader's share. So small a part of a shard is not worth a second reader's pass over it.


@dataclass(frozen=True)
class Piece:
    """The documents of a shard that fall in [low, high) of [0, 1), from a token of one of them on."""

    shard: int
    low: float = 0.0
    high: float = 1.0
    document: int = 0
    token: int = 0

    def holds(self, document: int) -> bool:
        # Multiples of the golden ratio spread evenly over every range, and need no count of the documents.
        return document >= self.document and self.low <= document * _GOLDEN % 1 < self.high


def epoch_shares(sizes: Sequence[int], epoch: int, num_readers: int) -> list[list[Piece]]:
    """The shards come in another order in each epoch."""
    order = random.Random(epoch).sample(range(len(sizes)), len(sizes))
    return cut([Piece(shard) for shard in order], sizes, num_readers)


def cut(pieces: Sequence[Piece], sizes: Sequence[int], num_readers: int) -> list[list[Piece]]:
    """Cut the pieces, laid end to end, into runs of equal size. So a reader has at most two in common with others."""
    weights = [max(sizes[piece.shard], 1) * (piece.high - piece.low) for piece in pieces]
    edges = [0.0, *accumulate(weights)]
    each = edges[-1] / num_readers
    shares: list[list[Piece]] = [[] for _ in range(num_readers)]
    reader = 0
    for piece, weight, start, end in zip(pieces, weights, edges, edges[1:], strict=False):
        rest = piece
        while reader + 1 < num_readers and (boundary := (reader + 1) * each) < end - _SLACK * each:
            if boundary > start + _SLACK * each:
                middle = piece.low + (piece.high - piece.low) * (boundary - start) / weight
                shares[reader].append(replace(rest, high=middle))
                rest = replace(rest, low=middle)
            reader += 1
        shares[reader].append(rest)
    return shares
