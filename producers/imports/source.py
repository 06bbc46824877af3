"""Turns a file or a pipe into lines of text, reading it once and in bounded memory."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fanline.errors import FanlineError, UsageError

Line = tuple[int, str]
"""Its number from 1, and its text with its ending: LF, CRLF or CR."""

MAX_ROW_CHARACTERS = 1_000_000
OVERLONG = ""
"""Stands for a line past the limit. No real line is empty, since each keeps its ending."""

_MAX_SKIPPED_CHARACTERS = 1_000_000_000
_GZIP = b"\x1f\x8b"
_UNPACK = "Unpack it, or pipe it into `fanline import` with - as the file."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV.",
    b"PAR1": "a Parquet file. Export it as CSV.",
    b"PGDMP": "a PostgreSQL dump. Export the table with `\\copy ... CSV HEADER`.",
    b"SQLite format": "an SQLite database. Export the table as CSV.",
    b"BZh": f"packed with bzip2. {_UNPACK}",
    b"\xfd7zXZ": f"packed with xz. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"packed with zstd. {_UNPACK}",
    _GZIP: f"gzipped twice. {_UNPACK}",
}

# A lone surrogate marks bytes that don't decode. They then cost one row at most, and none if
# they lie in a column that isn't used.
codecs.register_error("fanline-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Source:
    """A path, or `-` for standard input."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self._path = None if str(path) == "-" else Path(path)
        self._encoding = encoding or "utf-8"
        self._file: io.BufferedReader
        self.name = str(self._path or "Standard input")
        self.characters = 0
        """Read so far. The caller may reset it."""
        try:
            "".encode(self._encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {encoding} is unknown. Use a name such as utf-8, cp1252 or shift_jis."
            ) from None

    @property
    def share_read(self) -> float | None:
        """Unknown for a pipe."""
        if self._file.closed:
            return 1
        size = self._file.seekable() and os.fstat(self._file.fileno()).st_size
        return min(1, self._file.tell() / size) if size else None

    def lines(self) -> Iterator[Line]:
        try:
            with open(self._path or 0, "rb", closefd=self._path is not None) as self._file:
                yield from self._split(self._as_text(self._file))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FanlineError(
                f"{self.name} is a truncated or damaged gzip file ({error}). Copy it again."
            ) from error
        except UnicodeError as error:
            raise FanlineError(f"{self.name} does not fit --encoding: {error}.") from error
        except OSError as error:
            raise FanlineError(f"Cannot read {self.name}: {error.strerror}.") from error

    def _as_text(self, file: io.BufferedReader) -> io.TextIOWrapper:
        if file.isatty():
            raise FanlineError(f"{self.name} is a terminal. Name a file, or pipe one in.")
        data = gzip.GzipFile(fileobj=file, mode="rb") if file.peek(2).startswith(_GZIP) else file
        start = data.peek(16)
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise FanlineError(f"{self.name} is {what}")
        # It tells the Unicode encodings apart, and says plain utf-8 of all other bytes.
        found = json.detect_encoding(start)
        encoding = self._encoding if found == "utf-8" else found
        return io.TextIOWrapper(data, encoding, errors="fanline-mark", newline="")

    def _split(self, text: io.TextIOWrapper) -> Iterator[Line]:
        parts = iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(parts, 1):
            self.characters += (length := len(line))
            yield number, line if length <= MAX_ROW_CHARACTERS else OVERLONG
            while len(line) > MAX_ROW_CHARACTERS and not line.endswith(("\n", "\r")):
                length += len(line := next(parts, ""))
                if length > _MAX_SKIPPED_CHARACTERS:
                    raise FanlineError(
                        f"Line {number} has no end after {_MAX_SKIPPED_CHARACTERS:,} characters. "
                        "Check what wrote the file."
                    )
