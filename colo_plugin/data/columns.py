"""Decide, from names alone, which column plays which part."""

from collections.abc import Iterable
from typing import Any

from .arguments import DataArguments
from .report import DataError

Record = tuple[str, dict[str, Any]]  # the place, for messages, and the row

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "query", "problem"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "answer": ("completion", "answer", "output", "response", "solution", "target"),
    "text": ("text", "content", "document"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools",),
}
# Each shape's required and optional parts. The first shape that fits wins.
_SUPERVISED = [
    (("messages",), ("system", "tools")),
    (("prompt", "answer"), ("context", "system", "tools")),
    (("text",), ()),
]
_PREFERENCES = [(("chosen", "rejected"), ("prompt", "context", "system"))]


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def _flagged(args: DataArguments) -> dict[str, str]:
    return {part: fold(name) for part in _NAMES if (name := getattr(args, f"{part}_column", None))}


def known_names(args: DataArguments) -> set[str]:
    return {name for names in _NAMES.values() for name in names} | set(_flagged(args).values())


def find_columns(names: Iterable[str], args: DataArguments, preferences: bool, where: str) -> dict[str, str]:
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
    for required, optional in _PREFERENCES if preferences else _SUPERVISED:
        if all(found[part] for part in required) and flagged.keys() <= {*required, *optional}:
            parts = [part for part in (*required, *optional) if found[part]]
            for part in parts:
                if len(found[part]) > 1:
                    fix = "Rename one" if part == "system" else f"Choose one with --{part}_column"
                    raise DataError(f"{where}: {' and '.join(map(repr, found[part]))} could be the {part}. {fix}.")
            return {part: found[part][0] for part in parts}
    flags = "--prompt_column and --answer_column, or --messages_column, or --text_column"
    if preferences:
        flags = "--prompt_column, --chosen_column and --rejected_column"
    raise DataError(f"{where}: no known shape fits; {listing}. Name them in a header, or with {flags}.")
