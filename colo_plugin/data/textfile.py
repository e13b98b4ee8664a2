"""Read a text file in bounded pieces, and know the line of each."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa

from .arguments import DataArguments
from .report import DataError, Report, too_large

SURROGATE = re.compile("[\ud800-\udfff]")
# Arrow has no xz, and the standard library and fsspec have no Zstandard without another package.
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zstd": partial(pa.input_stream, compression="zstd"),
}
_SAMPLE = 1 << 20
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# With a second single-byte code page among them, chardet misreads short Western files.
_ENCODINGS = (*_UNICODE, "ascii", "cp1252", "cp932", "cp949", "cp950", "gb18030")
_NOT_ASCII = re.compile(r"[^\x00-\x7f].{0,19}")
_FIX = "Save the file as UTF-8, or name its encoding with --encoding (cp1252, cp1251, shift_jis, gb18030...)."


def open_binary(path: Path) -> Any:
    return DECOMPRESSORS.get(path.suffix.lower(), partial(open, mode="rb"))(path)


def _encoding_of(path: Path) -> str:
    with open_binary(path) as raw:
        # The extra byte tells chardet that the sample may end inside a character.
        sample = raw.read(_SAMPLE + 1)
    name = chardet.detect(
        sample, max_bytes=_SAMPLE, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    if name is None:
        raise DataError(f"{path}, line 1: this does not look like text. {_FIX}")
    # ASCII describes only the sample. It is a subset of UTF-8.
    return name.replace("ascii", "utf-8")


class TextFile:
    """An open file that knows its line number. No read is longer than one record may be."""

    def __init__(self, path: Path, args: DataArguments, report: Report) -> None:
        self.path = path
        self.limit = args.max_record_chars
        self.num_lines = 0
        self.report = report
        self.encoding = args.encoding or _encoding_of(path)
        self.must_announce = not args.encoding and self.encoding not in _UNICODE
        raw = open_binary(path)
        try:
            self.stream = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")
        except LookupError:
            raw.close()
            raise DataError(f"--encoding {args.encoding} is unknown. Use a name such as utf-8 or cp1251.") from None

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
        if not text.isascii():
            if bad := SURROGATE.search(text):
                raise DataError(f"{self._place(bad)}: these bytes are not {self.encoding}. {_FIX}")
            if self.must_announce and (letters := _NOT_ASCII.search(text)):
                name = self.encoding.replace("cp1252", "Windows-1252")
                event = f"files read as {name} (set --encoding if letters look wrong)"
                self.report.add(event, f"{self._place(letters)}, {letters[0]!r}")
                self.must_announce = False
        self.num_lines += text.count("\n")
        # Joined files have byte-order marks in the middle too.
        return text.replace("\ufeff", "")

    def _place(self, match: re.Match[str]) -> str:
        return self.at(self.num_lines + match.string.count("\n", 0, match.start()) + 1)
