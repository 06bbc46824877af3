"""Reads a file into batches of typed rows. It needs no database."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fanline.consumers.push.providers import OPTION_NAMES, check_device
from fanline.errors import FanlineError, UsageError
from fanline.producers.imports.columns import Columns
from fanline.producers.imports.kinds import DEVICES, FOLLOWS, Kind
from fanline.producers.imports.layout import HEAD_LINES, Layout, NoTable, find_layout
from fanline.producers.imports.source import MAX_ROW_CHARACTERS, Source
from fanline.producers.imports.times import AmbiguousDate, DateOrder, TimeReader
from fanline.producers.imports.values import BadValue, is_null, read_flag, read_id, read_text
from fanline.producers.url_guard import Allowlist
from fanline.text import one_line

BATCH_ROWS = 50_000
BATCH_CHARACTERS = 3_000_000
_SIGNS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}

Row = list[Any]
"""A line number, then one value for each field."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """For what a file doesn't show by itself."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """From a field to a column's name, or its number from 1, or "" to leave it unread."""
    encoding: str | None = None
    separator: str | None = None
    date_order: DateOrder | None = None
    timezone: tzinfo = UTC


class Rejection(NamedTuple):
    line: int
    reason: str


@dataclass
class Batch:
    rows: list[Row] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    self_follows: int = 0
    last_line: int = 0
    share_read: float | None = None


class Reader:
    def __init__(self, kind: Kind, path: str | Path, options: Options) -> None:
        self._kind = kind
        self._source = Source(path, options.encoding)
        self._columns = Columns(kind, options.columns)
        self._read_time = TimeReader(options.date_order, options.timezone)
        sign = self._separator = _SIGNS.get(str(options.separator).lower(), options.separator)
        if sign is not None and (len(sign) != 1 or sign.isalnum() or sign in '"\r\n'):
            raise UsageError("--separator takes one sign, such as ';', or the word tab or space.")
        self.column_names: dict[str, str] = {}
        """For each field that is read, the column that it comes from."""

    def batches(self) -> Iterator[Batch]:
        """At least one. Raises `FanlineError` in place of the batch that it can't finish."""
        source, head = self._source, []
        for line in (lines := source.lines()):
            head.append(line)
            if len(head) == HEAD_LINES or source.characters > MAX_ROW_CHARACTERS:
                break
        try:
            layout = find_layout(head, self._columns, self._separator)
        except NoTable as why:
            problem = f"{source.name} cannot be read as {self._kind.name}. {why}"
            raise FanlineError(problem) from None
        for name, index in layout.positions.items():
            self.column_names[name] = one_line(layout.header[index], 60) or f"column {index + 1}"
        convert, batch, count = self._converter(layout), Batch(), 0
        for number, cells in layout.records(chain(head[layout.first_line - 1 :], lines)):
            row = cells if isinstance(cells, str) else convert(number, cells)
            if isinstance(row, str):
                batch.rejections.append(Rejection(number, row))
            elif row[1] == row[2] and self._kind is FOLLOWS:
                batch.self_follows += 1
            else:
                batch.rows.append(row)
            batch.last_line, count = number, count + 1
            if count == BATCH_ROWS or source.characters > BATCH_CHARACTERS:
                batch.share_read, source.characters = source.share_read, 0
                yield batch
                batch, count = Batch(last_line=number), 0
        batch.share_read = 1
        yield batch

    def _converter(self, layout: Layout) -> Callable[[int, list[str]], Row | str]:
        """Makes the function that gives a row's values, or the reason to reject it."""
        readers = {"bigint": read_id, "boolean": read_flag, "timestamptz": self._read_time}
        steps: list[tuple[int, str, int, Any]] = [
            (slot, name, layout.positions[name], readers.get(sql_type, read_text))
            for slot, (name, sql_type) in enumerate(self._kind.fields.items(), 1)
            if name in layout.positions
        ]
        unread, width = [None] * len(self._kind.fields), len(layout.header)
        fewest = max(layout.positions.values()) + 1 if layout.whole_rows_only else 0
        allowlist = Allowlist.load() if self._kind is DEVICES else None

        def convert(number: int, cells: list[str]) -> Row | str:
            if len(cells) != width:
                if len(cells) < fewest or any(cell.strip() for cell in cells[width:]):
                    return f"the row has {len(cells)} cells, and the table {width} columns"
                cells = cells + [""] * (width - len(cells))
            row: Row = [number, *unread]
            for slot, name, index, read in steps:
                try:
                    row[slot] = read(cells[index])
                except BadValue as bad:
                    return f"{name} {bad}"
                except AmbiguousDate as doubt:
                    raise FanlineError(
                        f"Line {number}: {name} {doubt} To do without these dates, pass "
                        f"--column {name}= with no column."
                    ) from None
            return _checked_device(row, allowlist) if allowlist is not None else row

        return convert


def _checked_device(row: Row, allowlist: Allowlist) -> Row | str:
    """As for a request. The options that have columns of their own join the JSON ones."""
    line, user_id, provider, address, as_json, *loose = row
    try:
        document = "{}" if is_null(as_json or "") else as_json
        options = msgspec.json.decode(document, type=dict[str, str | None])
        options |= {n: v for n, v in zip(OPTION_NAMES, loose, strict=True) if not is_null(v or "")}
        return [line, user_id, *check_device(provider, address, options, allowlist)]
    except (msgspec.DecodeError, RecursionError):
        return "options is not a JSON object of strings"
    except UsageError as refusal:
        return one_line(refusal)


def follow_pairs(path: str | Path, options: Options | None = None) -> Iterator[tuple[int, int]]:
    """`(follower, followee)` in file order: with repeats, without self-follows and bad rows."""
    for batch in Reader(FOLLOWS, path, options or Options()).batches():
        yield from ((row[1], row[2]) for row in batch.rows)
