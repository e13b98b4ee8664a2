"""Read one cell as text, a number or a list, in the spellings that tables and JSON give them."""

import ast
import json
import math
import unicodedata
from typing import Any

from .report import DataError, Dropped
from .textfile import SURROGATE

_TRUTH = {
    **dict.fromkeys(("true", "yes", "good", "correct", "chosen", "desirable"), 1.0),
    **dict.fromkeys(("false", "no", "bad", "incorrect", "wrong", "rejected", "undesirable"), 0.0),
}


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        if value.isascii():
            return value
        if SURROGATE.search(value):
            raise DataError(f"{column!r} holds half of a \\u surrogate pair, as a cut emoji leaves. Remove it.")
        return unicodedata.normalize("NFC", value)
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{column!r} holds {value!r:.60}, not text. Turn it into text, or name another column.")
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_filled_text(value: Any, column: str) -> str:
    if not (text := as_text(value, column)).strip():
        raise Dropped(f"empty {column!r}")
    return text


def is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str | list | dict) and not value)


def is_blank(value: Any) -> bool:
    """Whether a cell that should hold a list or an object is empty, as a table writes that too."""
    return is_empty(value) or value in ("[]", "{}", "null")


def as_number(value: Any) -> float | None:
    """A score, weight or verdict, with true as 1 and false as 0. None if the cell holds something else."""
    if isinstance(value, str):
        value = _TRUTH.get(value.strip().casefold(), value.replace(",", "."))
    try:
        return None if is_empty(value) or math.isnan(number := float(value)) else number
    except (TypeError, ValueError, OverflowError):
        return None


def parsed(value: Any) -> Any:
    """A table holds a list or an object as JSON or, from pandas, as a Python literal. Other cells stay as they are."""
    if isinstance(value, str) and (text := value.strip()).startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text)
            # Python's parser reports a long chain of operators as a lack of memory.
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def as_list(value: Any, column: str) -> list[Any]:
    """A lone object is a list of one."""
    value = parsed(value)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value] if value else []
    if as_text(value, column).strip() in ("", "null"):
        return []
    raise DataError(f"{column!r} holds {value!r:.60}, not a list. Write it as a JSON list, or name another column.")


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Remove null keys at every depth, except those in `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    return value
