"""Reads a file into batches of typed rows. It needs no database."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from itertools import chain
from pathlib import Path

from fanline.errors import UsageError
from fanline.producers.imports.columns import Columns
from fanline.producers.imports.kinds import FOLLOWS, Kind, Row
from fanline.producers.imports.layout import Detector, Layout, take_head
from fanline.producers.imports.problems import BadValue, Rejection, Unreadable
from fanline.producers.imports.records import WHITESPACE, JsonLines, Line
from fanline.producers.imports.source import Source, check_encoding
from fanline.producers.imports.times import AmbiguousDate, DateOrder, TimeReader
from fanline.text import one_line

BATCH_ROWS = 50_000
BATCH_CHARACTERS = 3_000_000

_SEPARATOR_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "space": WHITESPACE,
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """For what a file doesn't show by itself."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """From a field to a column's name, or its number from 1, or "" to leave it unread."""
    encoding: str | None = None
    separator: str | None = None
    date_order: DateOrder | None = None
    timezone: tzinfo = UTC


@dataclass
class Batch:
    columns: dict[str, str]
    """For each field that is read, the column that it comes from."""
    rows: list[Row] = field(default_factory=list)
    """Each is a line number, then a value for each of the kind's fields."""
    rejections: list[Rejection] = field(default_factory=list)
    self_follows: int = 0
    last_line: int = 0
    share_read: float | None = None


class Reader:
    def __init__(self, kind: Kind, path: str | Path, options: Options) -> None:
        if options.encoding:
            check_encoding(options.encoding)
        self._kind = kind
        self._source = Source(path, options.encoding)
        self._columns = Columns(kind, options.columns)
        self._separator = _separator(options.separator)
        self._read_time = TimeReader(options.date_order, options.timezone)
        self._characters = 0

    def batches(self) -> Generator[Batch, None, None]:
        """At least one. Raises `Unreadable` in place of the batch that it can't finish."""
        lines = self._numbered_lines()
        head = take_head(lines)
        detector = Detector(self._source.name, head, self._kind, self._columns)
        layout = detector.layout(self._separator)
        body = chain((line for line in head if line[0] >= layout.first_line), lines)
        convert = self._converter(layout)
        drops_loops = self._kind is FOLLOWS
        columns = {
            name: one_line(layout.header[index], 60) or f"column {index + 1}"
            for name, index in layout.positions.items()
        }
        batch, count, number = Batch(columns), 0, 0
        for number, cells in layout.syntax.records(body):
            row = cells if isinstance(cells, str) else convert(number, cells)
            if isinstance(row, str):
                batch.rejections.append(Rejection(number, row))
            elif drops_loops and row[1] == row[2]:
                batch.self_follows += 1
            else:
                batch.rows.append(row)
            count += 1
            if count == BATCH_ROWS or self._characters > BATCH_CHARACTERS:
                yield self._finished(batch, number)
                batch, count = Batch(columns), 0
        yield self._finished(batch, number)

    def _numbered_lines(self) -> Iterator[Line]:
        for line in enumerate(self._source.lines(), 1):
            self._characters += len(line[1])
            yield line

    def _finished(self, batch: Batch, last_line: int) -> Batch:
        batch.last_line, batch.share_read = last_line, self._source.share_read
        self._characters = 0
        return batch

    def _converter(self, layout: Layout) -> Callable[[int, list[str]], Row | str]:
        """Makes the function that gives a row's values, or the reason to reject it."""
        fields, width = self._kind.fields, len(layout.header)
        steps = [
            (slot, layout.positions[each.name], each.read or self._read_time)
            for slot, each in enumerate(fields, 1)
            if each.name in layout.positions
        ]
        unread: Row = [None] * (len(fields) + 1)
        # Free text that was cut by a line break or a separator must not pass for whole.
        whole_rows_only = self._kind.has_free_text and not isinstance(layout.syntax, JsonLines)
        last_used = max(layout.positions.values())
        check = self._kind.make_check() if self._kind.make_check else None

        def convert(number: int, cells: list[str]) -> Row | str:
            if len(cells) != width:
                too_few = whole_rows_only and len(cells) <= last_used
                if too_few or any(cell.strip() for cell in cells[width:]):
                    return f"the row has {len(cells)} cells, and the table {width} columns"
                cells += [""] * (width - len(cells))
            row = unread.copy()
            row[0] = number
            try:
                for slot, index, read in steps:
                    row[slot] = read(cells[index])
            except BadValue as bad:
                return f"{fields[slot - 1].name} {bad}"
            except AmbiguousDate as doubt:
                name = fields[slot - 1].name
                raise Unreadable(
                    f"Line {number}: {name} {doubt} To do without these dates, pass "
                    f"--column {name}= with no column."
                ) from None
            return check(row) if check else row

        return convert


def follow_pairs(path: str | Path, options: Options | None = None) -> Iterator[tuple[int, int]]:
    """`(follower, followee)` in file order: with repeats, without self-follows and bad rows."""
    for batch in Reader(FOLLOWS, path, options or Options()).batches():
        yield from ((row[1], row[2]) for row in batch.rows)


def _separator(given: str | None) -> str | None:
    if given is None:
        return None
    separator = _SEPARATOR_NAMES.get(given.lower(), given)
    if len(separator) != 1 or separator.isalnum() or separator in '"\r\n':
        raise UsageError("--separator takes one sign, such as ';', or the word tab or space.")
    return separator
