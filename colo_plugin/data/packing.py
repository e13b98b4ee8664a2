"""Join documents into rows of one length."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from .tokenized import IGNORED

Tag = TypeVar("Tag")
Row = dict[str, np.ndarray]


def pack(documents: Iterable[tuple[Tag, np.ndarray]], length: int, isolate: bool) -> Iterator[tuple[Row, Tag, int]]:
    """Yield each row, the tag of the document in which it ends, and how many tokens of that one have been used."""
    pieces: list[np.ndarray] = []
    room = length
    for tag, ids in documents:
        used = 0
        while used < len(ids):
            piece = ids[used : used + room]
            pieces.append(piece)
            used += len(piece)
            room -= len(piece)
            if not room:
                yield _row(pieces, isolate), tag, used
                pieces, room = [], length
    if length - room > 1:  # a row of one token predicts nothing
        yield _row(pieces, isolate), tag, used


def _row(pieces: list[np.ndarray], isolate: bool) -> Row:
    ids = np.concatenate(pieces)
    if not isolate:
        return {"input_ids": ids, "labels": ids}
    # transformers builds a block-diagonal mask from positions that restart.
    positions = np.concatenate([np.arange(len(piece), dtype=ids.dtype) for piece in pieces])
    # Or one document's end would be trained to predict the next one's start.
    labels = np.where(positions == 0, IGNORED, ids)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}
