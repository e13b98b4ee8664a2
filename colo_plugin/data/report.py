"""What the loaders tell the user: errors that stop a run, and counts of what they changed."""

from collections import Counter
from collections.abc import Mapping

UNUSED_FIELD = "rows with a field that is not used, "
_MOST_EVENTS = 32


class DataError(ValueError):
    """Data that is broken or ambiguous. The message names the place, the cause and the fix."""


class Dropped(Exception):
    """A row with nothing to learn from. The message is the cause under which it is counted."""


def too_large(where: str, limit: int) -> DataError:
    return DataError(
        f"{where}: one record is longer than {limit:,} characters. "
        "Look for a quote that never closes, split the record, or raise --max_record_chars."
    )


class Report:
    """Counts events by cause and keeps only the first place of each, so it stays small."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, event: str, where: str, count: int = 1) -> None:
        # These quote the user's own names, of which there may be any number.
        if event not in self.counts and event.startswith(UNUSED_FIELD) and len(self.counts) >= _MOST_EVENTS:
            event = f"{UNUSED_FIELD}others"
        self.counts[event] += count
        self.first.setdefault(event, where)

    def add_notes(self, notes: set[str], where: str) -> None:
        for note in sorted(notes):
            self.add(note, where)

    def merge(self, counts: Mapping[str, int], first: Mapping[str, str]) -> None:
        """Add another report's events, which came after these."""
        for event, count in counts.items():
            self.add(event, first[event], count)

    def lines(self) -> list[str]:
        return [f"{event}: {count:,} (first: {self.first[event]})" for event, count in self.counts.items()]
