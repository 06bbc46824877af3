"""Splits lines into cells, for delimited text and for JSON Lines."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from fanline.producers.imports.source import MAX_ROW_CHARACTERS, OVERLONG, Line

Record = tuple[int, list[str] | str]
"""A row's first line, and its cells or why it has none. Blank lines and comments give no record."""

WHITESPACE = " "
"""As a separator: any run of spaces and tabs."""

_TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
_BAD_QUOTES = 'a quote is not closed where its cell ends; inside quotes, write " as ""'
# `#N/A` and its kin are what a spreadsheet leaves in place of a value; `#,` heads row numbers.
is_comment = re.compile(r"\s*(#(?!N/A|NV\b|[A-Z/0]+[!?]|#*[,;]|#+\t)|%|//)").match
# Bare separators, the rules under a header, a code fence, and psql's closing count.
is_filler = re.compile(r"""[\s,;|"=+:\-\x00\x1a\ufeff]+|\s*```\w*\s*|\(\d+ rows?\)\s*""").fullmatch
# A float would lose the digits of a large id.
_JSON_OBJECT = msgspec.json.Decoder(dict[str, object], float_hook=str)

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def delimited(
    lines: Iterable[Line], separator: str, padded: bool = True, hashtag_width: int | None = None
) -> Iterator[Record]:
    """If `padded`, spaces after a separator are no part of the cell.

    Where a row may begin with free text, a `#` line of `hashtag_width` cells is no comment.
    """
    fresh, put_back = iter(lines), deque[Line]()
    spaced, sign = padded or separator == WHITESPACE, separator.strip(WHITESPACE) or None
    dialect = csv.reader([], delimiter=separator, skipinitialspace=spaced, strict=True).dialect
    while line := put_back.popleft() if put_back else next(fresh, None):
        number, text = line
        if not text[:1].isalnum():
            is_row = hashtag_width and text.count(separator) + 1 >= hashtag_width
            if is_filler(text) or (is_comment(text) and not is_row):
                continue
        if text == OVERLONG:
            yield number, _TOO_LONG
        elif '"' in text:
            # A line is put back only once, so that bad quotes take linear time.
            yield number, _quoted_cells(text, iter(()) if put_back else fresh, put_back, dialect)
        else:
            cells = text.rstrip("\r\n").split(sign)
            yield number, [cell.lstrip(" ") for cell in cells] if padded and " " in text else cells


def _quoted_cells(
    first: str, following: Iterator[Line], put_back: deque[Line], dialect: Any
) -> list[str] | str:
    taken: list[Line] = []

    def continued() -> Iterator[str]:
        yield first
        room = MAX_ROW_CHARACTERS - len(first)
        for line in following:
            taken.append(line)
            room -= max(len(line[1]), 10)  # Short lines cost memory too.
            if room < 0 or line[1] == OVERLONG:
                return
            yield line[1]

    try:
        return next(csv.reader(continued(), dialect))
    except csv.Error:
        put_back.extend(taken)  # A stray quote must not swallow the rows below it.
    try:
        after_quote = rf'(?<!")" +(?={re.escape(dialect.delimiter)}|\s*$)'
        return next(csv.reader([re.sub(after_quote, '"', first)], dialect))
    except csv.Error:
        return _BAD_QUOTES


def json_lines(lines: Iterable[Line], keys: Sequence[str]) -> Iterator[Record]:
    for number, line in lines:
        if not (is_filler(line) or is_comment(line)):
            found = json_object(line)
            yield number, found if isinstance(found, str) else [_cell(found.get(k)) for k in keys]


def json_object(line: str) -> dict[str, object] | str:
    """The line's object, or why it has none."""
    try:
        return _TOO_LONG if line == OVERLONG else _JSON_OBJECT.decode(line)
    except UnicodeError:
        return "the row has bytes that are not text in this encoding; pass --encoding"
    except (msgspec.DecodeError, RecursionError):
        return "the row is not a JSON object"


def _cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
