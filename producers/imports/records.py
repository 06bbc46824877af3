"""Splits lines into cells, for delimited text and for JSON Lines.

A record is `(line number, cells)`. Where there are no cells to be had, a string stands in their
place and says why. Blank lines and comments give no record.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from fanline.producers.imports.source import MAX_ROW_CHARACTERS, OVERLONG

Line = tuple[int, str]
Record = tuple[int, list[str] | str]

WHITESPACE = " "
"""As a separator: any run of spaces and tabs."""

TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
_BAD_QUOTES = 'a quote is not closed where its cell ends; inside quotes, write " as ""'
# `#N/A` and its kin are what a spreadsheet leaves in place of a value; `#,` heads row numbers.
_COMMENT = re.compile(r"\s*(#(?!N/A|NV\b|[A-Z/0]+[!?]|#*[,;]|#+\t)|%|//)")
# Bare separators, the rules under a header, a code fence, and psql's closing count.
_FILLER = re.compile(r"""[\s,;|"=+:\-\x00\x1a\ufeff]*|\s*```\w*\s*|\(\d+ rows?\)\s*""")
# A float would lose the digits of a large id.
_JSON_OBJECT = msgspec.json.Decoder(dict[str, object], float_hook=str)

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def is_filler(line: str) -> bool:
    return line != OVERLONG and _FILLER.fullmatch(line) is not None


@dataclass(frozen=True)
class Delimited:
    separator: str
    padded: bool = True
    """Spaces after a separator are layout, and no part of the cell."""
    hashtag_width: int | None = None
    """Where a row may begin with free text, a `#` line of this many cells is a row."""

    def records(self, lines: Iterable[Line]) -> Iterator[Record]:
        separator = None if self.separator == WHITESPACE else self.separator
        queue = _Rereadable(lines)
        for number, line in queue:
            if not line[:1].isalnum() and self._says_nothing(line):
                continue
            if line == OVERLONG:
                yield number, TOO_LONG
            elif '"' in line:
                yield number, self._quoted_cells(line, queue)
            else:
                cells = line.rstrip("\r\n").split(separator)
                if self.padded and " " in line:
                    cells = [cell.lstrip(" ") for cell in cells]
                yield number, cells

    def _says_nothing(self, line: str) -> bool:
        if not is_comment(line):
            return is_filler(line)
        return self.hashtag_width is None or line.count(self.separator) + 1 < self.hashtag_width

    def _quoted_cells(self, first: str, queue: "_Rereadable") -> list[str] | str:
        taken: list[Line] = []

        def continued() -> Iterator[str]:
            yield first
            room = MAX_ROW_CHARACTERS - len(first)
            while room > 0 and (following := queue.take()):
                taken.append(following)
                if following[1] == OVERLONG:
                    return
                room -= max(len(following[1]), 10)  # Short lines cost memory too.
                yield following[1]

        try:
            return self._parse(continued())
        except csv.Error:
            # A stray quote must not swallow the rows below it.
            queue.put_back(taken)
        try:
            after_quote = rf'(?<!")" +(?={re.escape(self.separator)}|\s*$)'
            return self._parse([re.sub(after_quote, '"', first)])
        except csv.Error:
            return _BAD_QUOTES

    def _parse(self, lines: Iterable[str]) -> list[str]:
        spaced = self.padded or self.separator == WHITESPACE
        return next(
            csv.reader(lines, delimiter=self.separator, skipinitialspace=spaced, strict=True)
        )


class _Rereadable:
    """Lines that can be put back, but only once, so that bad quotes take linear time."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = iter(lines)
        self._returned: deque[Line] = deque()

    def __iter__(self) -> Iterator[Line]:
        for line in self._lines:
            yield line
            while self._returned:
                yield self._returned.popleft()

    def take(self) -> Line | None:
        return None if self._returned else next(self._lines, None)

    def put_back(self, lines: Iterable[Line]) -> None:
        self._returned.extend(lines)


@dataclass(frozen=True)
class JsonLines:
    keys: Sequence[str]

    def records(self, lines: Iterable[Line]) -> Iterator[Record]:
        for number, line in lines:
            if is_filler(line) or is_comment(line):
                continue
            found = json_object(line)
            if isinstance(found, str):
                yield number, found
            else:
                yield number, [_as_cell(found.get(key)) for key in self.keys]


def json_object(line: str) -> dict[str, object] | str:
    """The line's object, or why it has none."""
    if line == OVERLONG:
        return TOO_LONG
    try:
        return _JSON_OBJECT.decode(line)
    except UnicodeError:
        return "the row has bytes that are not text in this encoding; pass --encoding"
    except (msgspec.DecodeError, RecursionError):
        return "the row is not a JSON object"


def _as_cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
