"""Decide, from names alone, which column plays which part."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .arguments import DataArguments
from .report import UNUSED_FIELD, DataError

Record = tuple[str, dict[str, Any]]  # the place, for messages, and the row


class ArrowRow(dict[str, Any]):
    """A row from Arrow, which gives each nested object the keys of all the others, as nulls."""


_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "query", "problem"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "answer": ("completion", "answer", "output", "response", "solution", "target"),
    "text": ("text", "content", "document"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "input_ids": ("input_ids",),
}
MASKS = ("attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_SCORES = ("score", "scores", "rating", "reward")
# Parts that no flag names. The first name that is present is taken, and the others are reported as unused.
_EXTRA_NAMES = {
    "tools": ("tools", "functions"),
    "history": ("history", "chat_history", "conversation_history", "dialog_history", "dialogue_history"),
    "options": ("chat_template_kwargs",),
    "label": ("kto_tag", "is_correct", "desirable", "label", "correct"),
    "weight": ("sample_weight", "loss_weight", "weight"),
    "media": ("image", "images", "audio", "audios", "video", "videos"),
    **{
        f"{side}_score": tuple(
            name for word in _SCORES for name in (f"{side}_{word}", f"{side}-{word}", f"{word}_{side}")
        )
        for side in ("chosen", "rejected")
    },
    **{name: (name,) for name in ("labels", *MASKS)},
}
_ALL_NAMES = {name for names in (*_NAMES.values(), *_EXTRA_NAMES.values()) for name in names}
_CHAT = ("tools", "history", "options", "weight", "media")


class _Shape(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]  # two candidates for one of these are an error
    extra: tuple[str, ...]


# The first shape that fits wins.
_SUPERVISED = [
    _Shape(("messages",), ("system",), ("prompt", "answer", "label", *_CHAT)),
    _Shape(("prompt", "answer"), ("context", "system"), ("label", *_CHAT)),
    _Shape(("text",), (), ("weight",)),
    _Shape(("input_ids",), (), ("labels", *MASKS, "weight")),
]
_PREFERENCES = [
    _Shape(
        ("chosen", "rejected"),
        ("prompt", "context", "system"),
        ("messages", "chosen_score", "rejected_score", *_CHAT),
    )
]


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def _flagged(args: DataArguments) -> dict[str, str]:
    return {part: fold(name) for part in _NAMES if (name := getattr(args, f"{part}_column", None))}


def known_names(args: DataArguments) -> set[str]:
    return {"tools", *(name for names in _NAMES.values() for name in names)} | set(_flagged(args).values())


def _find_columns(names: Iterable[str], args: DataArguments, preferences: bool, where: str) -> dict[str, str]:
    """Map each part of the shape that fits to its folded column name."""
    present, flagged = dict.fromkeys(map(fold, names)), _flagged(args)
    listing = f"the columns are {', '.join(map(repr, present)):.300}"
    for part, name in flagged.items():
        if name not in present:
            raise DataError(f"{where}: --{part}_column is {name!r}, but {listing}. Name one of them.")
    free = present.keys() - flagged.values()
    found = {part: [flagged[part]] if part in flagged else [n for n in _NAMES[part] if n in free] for part in _NAMES}
    if not found["prompt"] and "context" not in flagged:
        found["prompt"], found["context"] = found["context"], []
    found |= {part: [n for n in usual if n in free] for part, usual in _EXTRA_NAMES.items()}
    for required, optional, extra in _PREFERENCES if preferences else _SUPERVISED:
        # Flags for a prompt and an answer ask for a pair, even if there are messages too.
        allowed = {*required, *optional, *(extra if "messages" in flagged else ())}
        if all(found[part] for part in required) and flagged.keys() <= allowed:
            parts = [part for part in (*required, *optional) if found[part]]
            for part in parts:
                if len(found[part]) > 1:
                    fix = "Rename one" if part == "system" else f"Choose one with --{part}_column"
                    raise DataError(f"{where}: {' and '.join(map(repr, found[part]))} could be the {part}. {fix}.")
            return {part: found[part][0] for part in (*parts, *extra) if found[part]}
    flags = "--prompt_column and --answer_column, or --messages_column, or --text_column"
    if preferences:
        flags = "--prompt_column, --chosen_column and --rejected_column"
    raise DataError(f"{where}: no known shape fits; {listing}. Name them in a header, or with {flags}.")


class Columns:
    """The parts of one file's rows. The first rows fix the shape, and a later row may only add a part to it."""

    def __init__(self, head: list[Record], args: DataArguments, preferences: bool) -> None:
        self._args = args
        self._preferences = preferences
        self._ignored = {fold(name) for name in (args.ignore_columns or "").split(",") if name.strip()}
        self._folded = {name: fold(name) for _, row in head for name in row}
        self.names = self._find(head[0][0])
        self._parts = {name: part for part, name in self.names.items()}

    def cells(self, row: dict[str, Any], notes: set[str]) -> dict[str, Any]:
        """The row's value for each part. Filled cells that play no part are noted."""
        if not row.keys() <= self._folded.keys():
            self._add(row)
        cells = dict.fromkeys(self.names)
        for key, value in row.items():
            name = self._folded[key]
            if part := self._parts.get(name):
                cells[part] = value
            elif value is not None and value != "" and name not in self._ignored:
                notes.add(unused(name))
        return cells

    def _find(self, where: str) -> dict[str, str]:
        names = (name for name in self._folded.values() if name not in self._ignored)
        return _find_columns(names, self._args, self._preferences, where)

    def _add(self, row: dict[str, Any]) -> None:
        new = {name: fold(name) for name in row if name not in self._folded}
        self._folded |= new
        if _ALL_NAMES.isdisjoint(new.values()):
            return
        # A late column that would be ambiguous, or make another shape, stays unused.
        with suppress(DataError):
            found = self._find("")
            if found.items() >= self.names.items() and next(iter(found)) == next(iter(self.names)):
                self.names = found
                self._parts = {name: part for part, name in found.items()}


def unused(name: str) -> str:
    return f"{UNUSED_FIELD}{name[:40]!r}"
