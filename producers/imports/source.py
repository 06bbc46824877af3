"""Turns a file or a pipe into lines of text, reading it once and in bounded memory."""

import codecs
import gzip
import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from fanline.errors import UsageError
from fanline.producers.imports.problems import Unreadable

MAX_ROW_CHARACTERS = 1_000_000
OVERLONG = ""
"""Stands for a line past the limit. No real line is empty, since each keeps its ending."""

_MAX_SKIPPED_CHARACTERS = 1_000_000_000
_CHUNK_BYTES = 1 << 16
_TELLING_BYTES = 64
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
# UTF-32's little-endian mark begins with that of UTF-16, so it comes first.
_UNICODE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_ENCODINGS_BY_ZEROS = {
    "x000": "utf-32-le",
    "000x": "utf-32-be",
    "x0x0": "utf-16-le",
    "0x0x": "utf-16-be",
}

# A lone surrogate marks bytes that don't decode. They then cost one row at most, and none if
# they lie in a column that isn't used.
_MARK_BAD_BYTES = "fanline-mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end", 0)))


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {encoding} is unknown. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None


class Source:
    """A path, or `-` for standard input."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self._path = None if str(path) == "-" else Path(path)
        self._encoding = encoding
        self._size = self._consumed = 0
        self.name = str(self._path or "Standard input")

    @property
    def share_read(self) -> float | None:
        """Unknown for a pipe."""
        return min(1, self._consumed / self._size) if self._size else None

    def lines(self) -> Iterator[str]:
        try:
            with io.FileIO(self._path or 0, closefd=self._path is not None) as file:
                if file.isatty():
                    raise Unreadable(f"{self.name} is a terminal. Name a file, or pipe one in.")
                status = os.fstat(file.fileno())
                self._size = status.st_size if stat.S_ISREG(status.st_mode) else 0
                chunks = _unpacked(iter(partial(self._read, file), b""))
                yield from _split_lines(self._decoded(chunks))
        except EOFError as error:
            raise Unreadable(
                f"{self.name} is truncated: its gzip data ends early. Copy or export it again."
            ) from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise Unreadable(
                f"{self.name} is a damaged gzip file ({error}). Copy or export it again."
            ) from error
        except UnicodeError as error:
            raise Unreadable(f"{self.name} does not fit --encoding: {error}.") from error
        except OSError as error:
            raise Unreadable(f"Cannot read {self.name}: {error.strerror}.") from error

    def _read(self, file: io.FileIO) -> bytes:
        chunk = os.read(file.fileno(), _CHUNK_BYTES)
        self._consumed += len(chunk)
        return chunk

    def _decoded(self, chunks: Iterator[bytes]) -> Iterator[str]:
        start = _take_start(chunks)
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise Unreadable(f"{self.name} is {what}")
        encoding = _marked_encoding(start) or self._encoding or _unmarked_encoding(start)
        decoder = codecs.getincrementaldecoder(encoding)(_MARK_BAD_BYTES)
        yield decoder.decode(start).lstrip("\ufeff")
        yield from map(decoder.decode, chunks)
        yield decoder.decode(b"", final=True)


class _Stream(io.RawIOBase):
    """Gives gzip the chunks as a file: a pipe can't be rewound after a look at its start."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def read(self, size: int = -1, /) -> bytes:
        data = self._chunk.read(size)
        while len(data) < size and (chunk := next(self._chunks, b"")):
            self._chunk = io.BytesIO(chunk)
            data += self._chunk.read(size - len(data))
        return data


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    start = _take_start(chunks)
    chunks = chain([start], chunks)
    if not start.startswith(_GZIP):
        return chunks
    read: Callable[[int], bytes] = gzip.GzipFile(fileobj=_Stream(chunks), mode="rb").read
    return iter(partial(read, _CHUNK_BYTES), b"")


def _take_start(chunks: Iterator[bytes]) -> bytes:
    start = b""
    while len(start) < _TELLING_BYTES and (chunk := next(chunks, b"")):
        start += chunk
    return start


def _marked_encoding(start: bytes) -> str | None:
    return next((e for e in _UNICODE_ENCODINGS if start.startswith("\ufeff".encode(e))), None)


def _unmarked_encoding(start: bytes) -> str:
    """UTF-16 and UTF-32 show in where the zero bytes of ASCII characters fall."""
    zeros = "".join("x" if byte else "0" for byte in start[:4])
    return _ENCODINGS_BY_ZEROS.get(zeros, "utf-8")


def _split_lines(texts: Iterator[str]) -> Iterator[str]:
    """Lines end in LF, CRLF or CR, and keep that ending."""
    unfinished = ""
    skipped = 0  # Of a line that was already given out as OVERLONG.
    for text in texts:
        # Not str.splitlines, which also splits at form feeds and Unicode's separators.
        lines = io.StringIO(unfinished + text, newline="").readlines()
        # A last line that ends in CR may have its LF in the next chunk.
        unfinished = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        if lines and skipped:
            del lines[0]
            skipped = 0
        elif lines and len(lines[0]) > MAX_ROW_CHARACTERS:
            lines[0] = OVERLONG
        yield from lines
        if skipped or len(unfinished) > MAX_ROW_CHARACTERS:
            if not skipped:
                yield OVERLONG
            skipped += len(unfinished)
            unfinished = unfinished[-1:]
            if skipped > _MAX_SKIPPED_CHARACTERS:
                raise Unreadable(
                    f"A line has no end after {_MAX_SKIPPED_CHARACTERS:,} characters. "
                    "Check what wrote the file."
                )
    if unfinished and not skipped:
        yield unfinished
