"""Stream the objects of a JSON array or of JSON Lines, whichever the file really holds.

The JSON readers of Arrow and `datasets` give no line numbers, turn 1.50 into 1.5, need one type for each column, and
refuse comments and code fences.
"""

import json
import re
from collections.abc import Iterator

from .columns import Record
from .report import DataError, too_large
from .textfile import TextFile

_CHUNK = 1 << 16
_BETWEEN = re.compile(r"[\s,]+|(?:```|//).*")
_WRAPPER = re.compile(r'\{\s*"(?:data|train|rows|records|examples|items)"\s*:\s*\[', re.IGNORECASE)


class _Number(float):
    """Prints as it was written, so that an answer of 1.50 is not learnt as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_json(file: TextFile, may_be_wrapped: bool) -> Iterator[Record]:
    decoder = json.JSONDecoder(parse_float=_Number, strict=False)
    buffer, at, line, ended = "", 0, 1, False
    lookahead, closers = _CHUNK, ""
    while True:
        if not ended and len(buffer) - at < lookahead:
            more = file.read(lookahead)
            buffer, at, ended = buffer[at:] + more, 0, not more
        if at == len(buffer):
            break
        end = at + 1
        if between := _BETWEEN.match(buffer, at):
            end = between.end()
        elif not closers and buffer[at] == "[":
            closers = "]"
        elif not closers and may_be_wrapped and (wrapper := _WRAPPER.match(buffer, at)):
            closers, end = "]}", wrapper.end()
        elif closers.startswith(buffer[at]):
            closers = closers[1:]
        else:
            try:
                row, end = decoder.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                # The decoder blames the start of a string or literal that the buffer's end cut.
                if not ended and (error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16):
                    if len(buffer) - at > file.limit:
                        raise too_large(file.at(line), file.limit) from None
                    lookahead = 2 * (len(buffer) - at)
                    continue
                stop = line + buffer.count("\n", at, error.pos)
                cause = f"{error.msg.removesuffix(' at')} at line {stop}"
                raise DataError(f"{file.at(line)}: invalid JSON ({cause}). Fix or remove this record.") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{file.at(line)}: unreadable JSON ({error}). Fix or remove this record.") from None
            if end - at > file.limit:
                raise too_large(file.at(line), file.limit)
            if not isinstance(row, dict | str) or closers == "}":
                raise DataError(f'{file.at(line)}: {row!r:.40} is not a row. Write rows as {{"column": "value"}}.')
            yield file.at(line), {"text": row} if isinstance(row, str) else row
            lookahead = _CHUNK
        line += buffer.count("\n", at, end)
        at = end
    if closers:
        raise DataError(f"{file.at(line)}: the file ends before its closing {closers}. Export or copy it again.")
