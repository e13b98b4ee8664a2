"""Decode a text file in bounded pieces, whatever its encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

from .arguments import DataArguments
from .report import DataError, Report, too_large

SURROGATE = re.compile("[\ud800-\udfff]")
_SAMPLE = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Other code pages show as runs of high bytes, or as signs that Western text hardly has.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\x81\x83\x8d\x8f\x90\x9d\xa5\xb3\xb9\xbe\xf0\xfd\xfe]")


def _detect_encoding(head: bytes) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if head.count(0) > len(head) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    # A full sample may end in half of a UTF-8 character.
    may_be_utf8 = head[: _SAMPLE - 3].isascii() or not head.decode("utf-8", "ignore").isascii()
    return "utf-8" if may_be_utf8 or _NOT_WESTERN.search(head) else "cp1252"


class TextFile:
    """An open file that knows its line number. No read is longer than one record may be."""

    def __init__(self, path: Path, args: DataArguments, report: Report) -> None:
        self.path, self.limit, self.num_lines = path, args.max_record_chars, 0
        self.raw = gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")
        try:
            self.encoding = args.encoding or _detect_encoding(self.raw.read(_SAMPLE))
            self.raw.seek(0)
            self.stream = io.TextIOWrapper(self.raw, self.encoding, errors="surrogateescape")
        except LookupError:
            self.raw.close()
            raise DataError(f"--encoding {args.encoding} is unknown. Use a name such as utf-8 or cp1251.") from None
        if self.encoding == "cp1252" and not args.encoding:
            report.add("files read as Windows-1252 (set --encoding if letters look wrong)", str(path))

    def close(self) -> None:
        self.stream.close()

    def at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
        return self._checked(self.stream.read(size))

    def __iter__(self) -> Iterator[str]:
        while line := self.stream.readline(self.limit + 1):
            if len(line) > self.limit and not line.endswith("\n"):
                raise too_large(self.at(self.num_lines + 1), self.limit)
            yield self._checked(line)

    def _checked(self, text: str) -> str:
        if not text.isascii() and (bad := SURROGATE.search(text)):
            where = self.at(self.num_lines + text.count("\n", 0, bad.start()) + 1)
            raise DataError(
                f"{where}: these bytes are not {self.encoding}. "
                "Save the file as UTF-8, or name its encoding with --encoding (cp1252, cp1251, shift_jis, gb18030...)."
            )
        self.num_lines += text.count("\n")
        # Joined files have byte-order marks in the middle too.
        return text.replace("\ufeff", "")
