"""Recognises a file's form from its first lines: separator, header, and where the rows begin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fanline.producers.imports.columns import Columns, Positions, squeezed
from fanline.producers.imports.kinds import Kind
from fanline.producers.imports.problems import Unreadable, quoted
from fanline.producers.imports.records import (
    WHITESPACE,
    Delimited,
    JsonLines,
    Line,
    is_comment,
    is_filler,
    json_object,
)
from fanline.producers.imports.source import MAX_ROW_CHARACTERS, OVERLONG
from fanline.producers.imports.values import looks_like_address, looks_like_id

HEAD_LINES = 1000
_MAX_COLUMNS = 2000
_SEPARATORS = ("\t", ",", ";", "|", WHITESPACE)
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t]*\s*', re.IGNORECASE)

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    syntax: Delimited | JsonLines
    header: Sequence[str]
    """One name for each column, empty where it has none."""
    positions: Positions
    first_line: int


def take_head(lines: Iterator[Line]) -> list[Line]:
    head: list[Line] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line[1])
        if len(head) == HEAD_LINES or size > MAX_ROW_CHARACTERS or line[1] == OVERLONG:
            break
    return head


class Detector:
    def __init__(self, name: str, head: list[Line], kind: Kind, columns: Columns) -> None:
        self._name, self._head, self._kind, self._columns = name, head, kind, columns
        self._content = [(n, text) for n, text in head if not (is_filler(text) or is_comment(text))]

    def layout(self, separator: str | None) -> Layout:
        if not self._content:
            raise self._refusal("It is empty, or has only comments. Check the export.")
        first = self._content[0][1]
        if first == OVERLONG:
            raise self._refusal(
                f"Its first row is longer than {MAX_ROW_CHARACTERS:,} characters. "
                "Put one row on each line."
            )
        if re.match(r'\s*\{\s*"', first):
            return self._json_lines()
        if re.match(r"\s*(\{\s*$|\[\s*(\{|\[|$))", first):
            raise self._refusal("It is one JSON document. Make JSON Lines of it: `jq -c '.[]'`.")
        if declared := _SEPARATOR_LINE.fullmatch(first):
            separator = separator or declared[1]
            self._head = self._head[self._content[0][0] :]
        tables = {each: self._rows(each) for each in ([separator] if separator else _SEPARATORS)}
        for each, rows in tables.items():
            if layout := self._by_header(each, rows):
                return layout
        likeliest = max(tables, key=lambda each: self._evidence(tables[each]))
        return self._by_rows(likeliest, tables[likeliest])

    def _rows(self, separator: str) -> list[_Row]:
        records = Delimited(separator).records(self._head)
        return [(n, c) for n, c in records if isinstance(c, list) and len(c) <= _MAX_COLUMNS]

    def _is_data(self, cells: list[str]) -> bool:
        return sum(map(looks_like_id, cells)) >= self._kind.id_count

    def _evidence(self, rows: list[_Row]) -> tuple[int, int, int]:
        """The right separator gives rows of ids, splits them, and splits them all alike."""
        widths = [len(cells) for _, cells in rows if self._is_data(cells)]
        return len(widths), sum(width > 1 for width in widths), -len(set(widths))

    def _by_header(self, separator: str, rows: list[_Row]) -> Layout | None:
        """Finds the first row that names the fields. Whatever stands above it is a title."""
        if self._columns.numbered:
            return None
        for index, (number, cells) in enumerate(rows):
            if looks_like_id(cells[0]) and self._is_data(cells):
                return None
            if not (positions := self._columns.find(cells)):
                continue
            # A title can hold the right words, but seldom as many as the rows have cells.
            below = [len(row) for _, row in rows[index + 1 :]]
            if separator != WHITESPACE or not below or len(cells) in below:
                return self._delimited(separator, cells, positions, number + 1)
        return None

    def _by_rows(self, separator: str, rows: list[_Row]) -> Layout:
        """Finds the first row of ids, and asks what the lines above it say of its columns."""
        data = next((row for row in rows if self._is_data(row[1])), None)
        if data is None:
            raise self._no_ids()
        number, cells = data
        words = [row for row in rows if row[0] < number and not any(map(looks_like_id, row[1]))]
        first_line = words[-1][0] + 1 if words else self._head[0][0]
        header = self._header_above(number, words[-1] if words else None, len(cells), separator)
        names = header or [""] * len(cells)
        positions = self._columns.find(names)
        if not positions and not header and not self._columns.any_required_picked:
            positions = self._in_given_order(cells, names)
        if not positions:
            raise self._refusal(self._columns.advice(names))
        return self._delimited(separator, names, positions, first_line)

    def _header_above(
        self, number: int, words: _Row | None, width: int, separator: str
    ) -> list[str] | None:
        if words:
            if separator != WHITESPACE and len(words[1]) > 1 and _filled(words[1]) >= min(2, width):
                return words[1]
            if len(names := _loose_names(dict(self._head)[words[0]])) == width:
                return names
        comments = [text for n, text in self._head if n < number and is_comment(text)]
        for names in map(_loose_names, reversed(comments)):
            if len(names) == width and self._columns.find(names):
                return names
        return None

    def _in_given_order(self, cells: list[str], names: list[str]) -> Positions | None:
        """An edge list: with as many ids as fields, the first id is the one who acts."""
        ids = [index for index, cell in enumerate(cells) if looks_like_id(cell)]
        if not len(ids) == len(self._kind.required) == self._kind.id_count:
            return None
        numbers = {field: str(i + 1) for field, i in zip(self._kind.required, ids, strict=True)}
        return self._columns.picking(numbers).find(names)

    def _delimited(
        self, separator: str, header: list[str], positions: Positions, first_line: int
    ) -> Layout:
        syntax = Delimited(separator)
        if self._kind.has_free_text:
            header_line = dict(self._head).get(first_line - 1, "")
            syntax = replace(syntax, padded=f"{separator} " in header_line)
        if 0 not in (positions[field] for field in self._kind.required[: self._kind.id_count]):
            syntax = replace(syntax, hashtag_width=len(header))
        return Layout(syntax, header, positions, first_line)

    def _json_lines(self) -> Layout:
        objects = (json_object(text) for _, text in self._content)
        seen = dict.fromkeys(key for each in objects if isinstance(each, dict) for key in each)
        keys = list(seen)[:_MAX_COLUMNS]
        if not keys:
            raise self._refusal("It looks like JSON Lines, but no line is a whole object.")
        positions = self._columns.find(keys)
        if not positions:
            raise self._refusal(self._columns.advice(keys))
        for field in self._columns.unplaced(positions):  # Its key may first appear far down.
            positions[field] = len(keys)
            keys.append(field)
        return Layout(JsonLines(keys), keys, positions, first_line=1)

    def _no_ids(self) -> Unreadable:
        text = self._content[0][1].strip()
        cells = [re.split(r"[,;\s]", line, maxsplit=1)[0] for _, line in self._content[:20]]
        if squeezed(text).startswith("accountaddress") or any(map(looks_like_address, cells)):
            return self._refusal(
                "Like Mastodon's export, it holds account addresses, not ids. Such a file is one "
                "account's list and does not say whose. Export numeric ids from the database, "
                f"in the columns {' and '.join(self._kind.required)}."
            )
        return self._refusal(
            f"Its first {len(self._head):,} lines have neither a header that names "
            f"{', '.join(self._kind.required)} nor a row with their ids; it begins {quoted(text)}. "
            "If it is the right file, pass --column, --separator or --encoding."
        )

    def _refusal(self, why: str) -> Unreadable:
        return Unreadable(f"{self._name} cannot be read as {self._kind.name}. {why}")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _loose_names(line: str) -> list[str]:
    """The names in a line like `# columns: Followee ID, Follower ID`, whatever parts them."""
    text = re.sub(r"(?i) (id)\b", r"\1", line.rpartition(":")[2])
    names = re.split(r"[,;|\t]", text) if re.search(r"[,;|\t]", text) else text.split()
    return [name.strip("#%/ \r\n") for name in names if squeezed(name)]
