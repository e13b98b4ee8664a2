"""Stream the rows of a CSV or TSV file, finding its separator and its header.

The CSV readers of Arrow and `datasets` must be told both, and count rows where errors need lines.
"""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from .arguments import DataArguments
from .columns import Record, fold, known_names
from .report import DataError, too_large
from .textfile import TextFile

_HEADER_LINES = 30


def _find_header(head: list[str], separators: str, known: set[str]) -> tuple[int, str]:
    """Pick the line and separator that give the most known column names, or else the most cells."""

    def rank(choice: tuple[int, str]) -> tuple[int, int]:
        index, separator = choice
        cells = [cell.strip().strip('"') for cell in head[index].split(separator)]
        num_known = len(known.intersection(map(fold, cells)))
        return num_known, min(2, sum(map(bool, cells)))

    return max(((index, separator) for index in range(len(head)) for separator in separators), key=rank)


def read_table(file: TextFile, args: DataArguments, usual_separator: str) -> Iterator[Record]:
    lines = iter(file)
    head = list(islice(lines, _HEADER_LINES))
    if not head:
        return
    known = known_names(args)
    skipped, separator = _find_header(head, args.separator or usual_separator + ",;\t|", known)
    line, size = skipped + 1, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in chain(head[skipped:], lines):
            size += len(text)
            if size > file.limit + 1:
                raise too_large(file.at(line), file.limit)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), file.limit + 1))
    quoting: Any = csv.QUOTE_NONE if args.literal_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(bounded(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            where, line, size = file.at(line), skipped + reader.line_num + 1, 0
            # A cell of several lines may be code, whose indentation matters.
            cells = [cell.rstrip() if "\n" in cell else cell.strip() for cell in cells]
            if not any(cells) or cells == header or cells == ["```"]:
                continue
            if not header:
                header, width = cells, max(index + 1 for index, name in enumerate(cells) if name)
                if twice := [name for name in known if [*map(fold, header)].count(name) > 1]:
                    raise DataError(f"{where}: two columns are named {min(twice)!r}. Rename one.")
            elif any(cells[width:]) or len(cells) == 1 < width:
                raise DataError(
                    f"{where}: the header has {width} columns but this row has {len(cells)}. "
                    f"Put quotes around cells that hold {separator!r} or a line break, or set --separator."
                )
            else:
                yield where, dict(zip(header[:width], chain(cells, [""] * width), strict=False))
    except csv.Error as error:
        raise DataError(
            f"{file.at(line)}: a quoted cell is not closed properly ({error}). "
            'Write a quote inside a cell as "", or pass --literal_quotes if this file does not quote its cells.'
        ) from None
