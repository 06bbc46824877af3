"""Finds the table in a file's first lines: its header, its columns, and where its rows begin."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import mode

from fanline.producers.imports import records
from fanline.producers.imports.columns import Columns, Positions, squeezed
from fanline.producers.imports.records import WHITESPACE, Record, is_comment, is_filler
from fanline.producers.imports.source import MAX_ROW_CHARACTERS, OVERLONG, Line
from fanline.producers.imports.values import ADDRESS, looks_like_id, quoted

HEAD_LINES = 1000
_MAX_COLUMNS = 2000
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_SNIFFER = csv.Sniffer()
_SNIFFER.preferred = ["\t", ";", ",", "|", WHITESPACE]


class NoTable(Exception):
    """The message says why, and what to do."""


@dataclass(frozen=True)
class Layout:
    records: Callable[[Iterable[Line]], Iterator[Record]]
    header: list[str]
    """One name for each column, empty where it has none."""
    positions: Positions
    first_line: int
    whole_rows_only: bool = False
    """Free text that was cut by a line break or a separator must not pass for whole."""


def find_layout(head: list[Line], columns: Columns, separator: str | None) -> Layout:
    content = [(n, text) for n, text in head if not (is_filler(text) or is_comment(text))]
    if not content:
        raise NoTable("It is empty, or has only comments. Check the export.")
    number, first = content[0]
    if first == OVERLONG:
        limit = f"{MAX_ROW_CHARACTERS:,} characters"
        raise NoTable(f"Its first row is longer than {limit}. Put one row on each line.")
    if re.match(r'\s*\{\s*"', first):
        return _json_lines(content, columns)
    if re.match(r"\s*(\{\s*$|\[\s*(\{|\[|$))", first):
        raise NoTable("It is one JSON document. Make JSON Lines of it: `jq -c '.[]'`.")
    if (banner := head[0][1].lower().split())[:1] == ["%%matrixmarket"]:
        return _matrix_market(banner, number, columns)
    if declared := _SEPARATOR_LINE.fullmatch(first):
        head, separator = head[number:], separator or declared[1]
    separator = separator or _separator(content, columns)
    header, positions, first_line = _table(head, separator, columns)
    kind, header_line = columns.kind, dict(head).get(first_line - 1, "")
    split = partial(
        records.delimited,
        separator=separator,
        padded=not kind.has_free_text or f"{separator} " in header_line,
        hashtag_width=None if 0 in map(positions.get, kind.ids) else len(header),
    )
    return Layout(split, header, positions, first_line, kind.has_free_text)


def _separator(content: list[Line], columns: Columns) -> str:
    """That of the header, or else of most rows of ids. A title has none, or another."""
    shapes, only_pairs = [], True
    for line in content:
        # Without the cells' text, in which the sniffer would find false signs and quotes.
        outline = re.sub(r'"[^"]*"|[^\t;,| ]+', "", line[1])
        sign = _SNIFFER.sniff(f"{outline} x").delimiter
        for _, cells in _rows([line], sign):
            if sign != WHITESPACE and columns.named_by(cells):
                return sign
            if columns.is_data(cells):
                shapes.append((sign, len(cells)))
                only_pairs &= re.fullmatch(r"\s*\w+\s+\w+\s*", line[1]) is not None
    # An edge list may mix tabs and spaces, or align its pairs with several tabs.
    return WHITESPACE if not shapes or (only_pairs and len(set(shapes)) > 1) else mode(shapes)[0]


def _rows(lines: list[Line], separator: str) -> list[tuple[int, list[str]]]:
    found = records.delimited(lines, separator)
    return [(n, row) for n, row in found if isinstance(row, list) and len(row) <= _MAX_COLUMNS]


def _table(head: list[Line], separator: str, columns: Columns) -> tuple[list[str], Positions, int]:
    """The header, the fields' columns, and the first line below. What is above is a title."""
    rows = _rows(head, separator)
    for index, (number, cells) in enumerate(rows):
        if looks_like_id(cells[0]) and columns.is_data(cells):
            break
        # A title can hold the right words, but seldom as many as the rows have cells.
        widths = {len(row) for _, row in rows[index + 1 :]} if separator == WHITESPACE else ()
        if (positions := columns.named_by(cells)) and (not widths or len(cells) in widths):
            return cells, positions, number + 1

    number, cells = next((row for row in rows if columns.is_data(row[1])), (0, []))
    if not cells:
        raise NoTable(_why_no_ids(head, columns))
    titles = [(n, row) for n, row in rows if n < number and not any(map(looks_like_id, row))]
    comments = [_names(text) for n, text in reversed(head) if n < number and is_comment(text)]
    candidates = [names for names in comments if len(names) == len(cells) and columns.find(names)]
    if titles:  # The last may be a header that leaves the fields open.
        above, words = titles[-1]
        is_split = separator != WHITESPACE and len(words) > 1
        is_wide = is_split and sum(bool(word.strip()) for word in words) >= min(2, len(cells))
        names = words if is_wide else _names(dict(head)[above])
        if is_wide or len(names) == len(cells):
            candidates = [names]
    header = candidates[0] if candidates else [""] * len(cells)
    if not (positions := columns.find(header) if candidates else columns.in_given_order(cells)):
        raise NoTable(columns.advice(header))
    return header, positions, titles[-1][0] + 1 if titles else head[0][0]


def _names(line: str) -> list[str]:
    """The names in a line like `# columns: Followee ID, Follower ID`, whatever parts them."""
    text = re.sub(r"(?i) (id)\b", r"\1", line.rpartition(":")[2])
    names = re.split(r"[,;|\t]", text) if re.search(r"[,;|\t]", text) else text.split()
    return [name.strip("#%/ \r\n") for name in names if squeezed(name)]


def _why_no_ids(head: list[Line], columns: Columns) -> str:
    lines = [text.strip() for _, text in head if not (is_filler(text) or is_comment(text))] or [""]
    cells = [re.split(r"[,;\s]", line, maxsplit=1)[0] for line in lines[:20]]
    if squeezed(lines[0]).startswith("accountaddress") or any(map(ADDRESS.fullmatch, cells)):
        return (
            "Like Mastodon's export, it holds account addresses, not ids. Such a file is one "
            "account's list and does not say whose. Export numeric ids from the database, "
            f"in the columns {' and '.join(columns.kind.required)}."
        )
    return (
        f"Its first {len(head):,} lines have neither a header that names "
        f"{', '.join(columns.kind.required)} nor a row with their ids; it begins "
        f"{quoted(lines[0])}. If it is the right file, pass --column, --separator or --encoding."
    )


def _json_lines(content: list[Line], columns: Columns) -> Layout:
    objects = (records.json_object(text) for _, text in content)
    seen = dict.fromkeys(key for each in objects if isinstance(each, dict) for key in each)
    if not (keys := list(seen)[:_MAX_COLUMNS]):
        raise NoTable("It looks like JSON Lines, but no line is a whole object.")
    if not (positions := columns.find(keys)):
        raise NoTable(columns.advice(keys))
    for field in columns.kind.fields:
        if field not in positions and field not in columns.picks:  # Its key may appear far down.
            positions[field] = len(keys)
            keys.append(field)
    return Layout(partial(records.json_lines, keys=keys), keys, positions, first_line=1)


def _matrix_market(banner: list[str], size_line: int, columns: Columns) -> Layout:
    """An entry's row acts on its column. A symmetric matrix stores only one of each two entries."""
    positions = columns.in_given_order(["1", "2"])
    if not positions or "coordinate" not in banner or len(columns.kind.required) != 2:
        raise NoTable("It is a Matrix Market file, but no list of pairs in `coordinate` form.")

    def entries(lines: Iterable[Line]) -> Iterator[Record]:
        for number, cells in records.delimited(lines, WHITESPACE):
            yield number, (pair := cells[:2] if isinstance(cells, list) else cells)
            if mirrored and isinstance(pair, list) and len(set(filter(looks_like_id, pair))) == 2:
                yield number, pair[::-1]

    mirrored = bool({"symmetric", "skew-symmetric", "hermitian"}.intersection(banner))
    return Layout(entries, ["", ""], positions, size_line + 1)
