"""Honour the columns that say how good a row is: its label, its weight and its scores."""

from typing import Any

from .cells import as_number, is_empty
from .columns import unused
from .report import Dropped

# These names may mean a class, an option's index or kilograms. Each maps to a name that cannot.
_VAGUE = {"label": "kto_tag", "correct": "is_correct", "weight": "sample_weight"}


def doubted_names(head: list[dict[str, Any]]) -> set[str]:
    """The vague names whose first values do not show that they rate the rows."""
    doubted = set()
    rated = [cells for cells in head if not is_empty(cells.get("label"))]
    if not all(_is_truth(cells["label"]) for cells in rated) or _repeats_answers(rated):
        doubted |= {"label", "correct"}
    if not all(0 <= (as_number(cells.get("weight")) or 0) <= 1 for cells in head):
        doubted.add("weight")
    return doubted


def _is_truth(label: Any) -> bool:
    """KTO's labels are true or false. A class is more often 0 or 1, or yes or no."""
    word = str(label).strip().casefold()
    return word.isalpha() and word not in ("yes", "no") and as_number(word) in (0, 1)


def _repeats_answers(rated: list[dict[str, Any]]) -> bool:
    """Whether many prompts share two answers, one for each label, as in a set of yes-or-no questions."""
    prompts = {str(cells.get("prompt")) + str(cells.get("context")) for cells in rated}
    pairs = {(str(cells["answer"]), as_number(cells["label"])) for cells in rated if "answer" in cells}
    return len(prompts) > 2 and len(pairs) == len(dict(pairs)) == 2


def judge(cells: dict[str, Any], names: dict[str, str], doubted: set[str], notes: set[str]) -> None:
    """Drop a row that is marked as not to be learnt, and note the marks that training cannot follow."""
    for part in ("label", "weight"):
        if is_empty(cells.get(part)):
            continue
        name, number = names[part], as_number(cells[part])
        is_doubted = name in doubted or (part == "label" and name in _VAGUE and not _is_truth(cells[part]))
        if number is None or (is_doubted and number > 0):
            notes.add(unused(name))
        elif is_doubted:
            notes.add(f"rows kept though their {name!r} is false, 0 or less (rename it {_VAGUE[name]} to drop them)")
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
