"""Honour the columns that say how good a row is: its label, its weight and its scores."""

from collections.abc import Iterable
from typing import Any

from .cells import as_number, is_empty
from .columns import unused
from .report import Dropped


def are_verdicts(labels: Iterable[Any]) -> bool:
    """Whether labels say good or bad, as KTO's do. Others name a class or a topic."""
    return all(is_empty(label) or as_number(label) in (-1, 0, 1) for label in labels)


def judge(cells: dict[str, Any], names: dict[str, str], has_verdicts: bool, notes: set[str]) -> None:
    """Drop a row that is marked as not to be learnt, and note the marks that training cannot follow."""
    for part in ("label", "weight"):
        if is_empty(cells.get(part)):
            continue
        name, number = names[part], as_number(cells[part])
        if number is None or (part == "label" and not (has_verdicts and are_verdicts([number]))):
            notes.add(unused(name))
        elif number <= 0:
            raise Dropped(f"marked as bad by {name!r} (--ignore_columns {name} keeps such rows)")
        elif number != 1:
            notes.add(f"rows with a {name!r} other than 0 or 1, trained as 1")
    if "chosen_score" in cells or "rejected_score" in cells:
        _compare_scores(cells, names, notes)
    if not is_empty(cells.get("media")):
        notes.add(f"rows trained without their {names['media']!r}, as only text is read")


def _compare_scores(cells: dict[str, Any], names: dict[str, str], notes: set[str]) -> None:
    parts = ("chosen_score", "rejected_score")
    chosen, rejected = (as_number(cells.get(part)) for part in parts)
    if chosen is None or rejected is None:
        notes.update(unused(names[part]) for part in parts if not is_empty(cells.get(part)))
    elif chosen < rejected:
        # A score may be a rank or a cost, so the columns' names win.
        notes.add("pairs kept as they are, though rejected has the higher score")
    elif chosen == rejected:
        notes.add("pairs kept as they are, though their scores are equal")
