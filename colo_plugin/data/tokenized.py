"""Rows that are tokenized already: `input_ids`, with `labels` or masks."""

from itertools import compress
from typing import Any

from .cells import as_list, is_empty
from .columns import MASKS
from .report import DataError, Dropped

IGNORED = -100
Tokens = tuple[list[int], list[int]]  # input ids and labels


def read_token_lists(cells: dict[str, Any]) -> dict[str, list[Any]]:
    if is_empty(cells["input_ids"]):
        raise Dropped("empty 'input_ids'")
    names = [name for name in ("input_ids", "labels", *MASKS) if not is_empty(cells.get(name))]
    return {name: as_list(cells[name], name) for name in names}


def checked_tokens(lists: dict[str, list[Any]], vocab_size: int, where: str, notes: set[str]) -> Tokens:
    """Apply the masks to the labels, and remove the padding."""
    ids = lists["input_ids"]
    for name, values in lists.items():
        if len(values) != len(ids):
            raise DataError(f"{where}: {name!r} has {len(values)} values for {len(ids)} tokens. Give one for each.")
        if name in MASKS:
            wrong = [value for value in values if value not in (0, 1)]
            fix = "Use 0 and 1."
        else:
            tokens = [value for value in values if value != IGNORED] if name == "labels" else values
            wrong = [value for value in tokens if type(value) is not int or not 0 <= value < vocab_size]
            fix = f"The tokenizer's ids run from 0 to {vocab_size - 1}. Tokenize with this model's tokenizer."
        if wrong:
            raise DataError(f"{where}: {name!r} holds {wrong[0]!r:.40}. {fix}")
    labels = lists.get("labels", ids)
    for name in MASKS:
        if name in lists:
            labels = [label if keep else IGNORED for label, keep in zip(labels, lists[name], strict=True)]
    if "attention_mask" in lists:
        ids, labels = (list(compress(values, lists["attention_mask"])) for values in (ids, labels))
    if not ids:
        raise Dropped("empty 'input_ids'")
    if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        notes.add("rows whose labels differ from their input_ids (the model shifts labels, so give them unshifted)")
    return ids, labels
