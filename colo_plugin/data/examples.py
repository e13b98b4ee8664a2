"""Turn the records of one file into examples, and count those that are dropped or changed."""

from collections.abc import Iterator
from itertools import chain, islice

from .arguments import DataArguments
from .cells import is_blank
from .columns import ArrowRow, Columns, Record, unused
from .report import DataError, Dropped, Report, too_large
from .shapes import Example, Row
from .turns import holds_history
from .verdicts import doubted_names, judge


def read_examples(
    records: Iterator[Record], args: DataArguments, report: Report, preferences: bool
) -> Iterator[Example]:
    # The first row may lack a key that the others have.
    head = list(islice(records, 64))
    if not head:
        return
    columns = Columns(head, args, preferences)
    first = [columns.cells(row, set()) for _, row in head]
    doubted = doubted_names(first)
    histories = [holds_history(cells["history"]) for cells in first if not is_blank(cells.get("history"))]
    has_history = all(histories)  # or the column is a patient's, a page's or a price's history
    # Rows without a history are written like the others of their file.
    as_chat = args.as_chat or (has_history and bool(histories))
    for where, record in chain(head, records):
        notes: set[str] = set()
        cells = columns.cells(record, notes)
        if not is_blank(history := cells.get("history")) and not (has_history and holds_history(history)):
            notes.add(unused(columns.names["history"]))
            cells["history"] = None
        if sum(len(str(cell)) for part, cell in cells.items() if cell and part != "media") > args.max_record_chars:
            raise too_large(where, args.max_record_chars)
        try:
            judge(cells, columns.names, doubted, notes)
            row = Row(where, cells, columns.names, isinstance(record, ArrowRow), notes)
            example = row.example(as_chat, args.render_chat)
        except Dropped as cause:
            report.add(f"dropped, {cause}", where)
        except DataError as error:
            raise DataError(f"{where}: {error}") from None
        else:
            if any(answer in ("null", "NULL", "NaN", "nan") for answer in example.answers):
                notes.add("kept as text, the word null or NaN")
            if notes:
                report.add_notes(notes, where)
            yield example
