"""Reads one cell as an id, a flag or text."""

import re

from fanline.producers.ids import MAX_ID, parse_id
from fanline.text import clip

_NULLS = frozenset({"", "null", "\\n", "none", "nan", "n/a"})
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}
# `'12` and `="12"` keep a spreadsheet from rounding. `12.000` is left out: it may be 12,000.
_DRESSED_ID = re.compile(r"""=?["']?\+?(?P<digits>[0-9]+)(?P<point>[.,]00?)?["']?""")
_SCIENTIFIC = re.compile(r"[0-9]+([.,][0-9]+)?e\+?[0-9]+", re.IGNORECASE)
_GROUPED = re.compile(r"[0-9]{1,3}([.,'\s][0-9]{3})+")
ADDRESS = re.compile(r"@?[^@\s]+@[^@\s]+|@\w+")
_ROUNDED = "was rounded, as spreadsheets do to long ids; export the column as text"
_UNDECODED = re.compile("[\ud800-\udfff]")


class BadValue(Exception):
    """Rejects one row. The message goes on from the field's name, as in `is missing`."""


def quoted(value: str) -> str:
    """A value from the file, short and safe enough for a message."""
    return '"' + clip(value, 60).replace("\n", "\\n") + '"'


def is_null(cell: str) -> bool:
    return cell.strip().lower() in _NULLS


def looks_like_id(cell: str) -> bool:
    return bool(_DRESSED_ID.fullmatch(cell.strip()) or _SCIENTIFIC.fullmatch(cell.strip()))


def read_id(cell: str) -> int:
    if cell.isdigit() and cell.isascii() and len(cell) < 19:  # Nearly every cell, and quicker.
        return int(cell)
    cell = cell.strip().lstrip("\ufeff")
    if not (dressed := _DRESSED_ID.fullmatch(cell)):
        raise BadValue(_why_no_id(cell))
    if (number := parse_id(dressed["digits"].lstrip("0") or "0")) is None:
        raise BadValue(f"{quoted(cell)} is above the largest id, {MAX_ID}")
    if dressed["point"] and number >= 2**53:  # A float is exact only below that.
        raise BadValue(f"{quoted(cell)} {_ROUNDED}")
    return number


def _why_no_id(cell: str) -> str:
    if is_null(cell):
        return "is missing"
    if _SCIENTIFIC.fullmatch(cell):
        return f"{quoted(cell)} {_ROUNDED}"
    if _GROUPED.fullmatch(cell):
        return f"{quoted(cell)} has a thousands or decimal separator; export ids as plain digits"
    if ADDRESS.fullmatch(cell):
        return f"{quoted(cell)} is an address, not a numeric id"
    return f"{quoted(cell)} is not a whole number from 0 up"


def read_flag(cell: str) -> bool | None:
    if (flag := _FLAGS.get(cell.strip().lower())) is None and not is_null(cell):
        raise BadValue(f"{quoted(cell)} is neither true nor false")
    return flag


def read_text(cell: str) -> str:
    """The cell as it stands. It may be a secret, so no message quotes it."""
    if "\x00" in cell:
        raise BadValue("has a NUL character, which PostgreSQL cannot store")
    if not cell.isascii() and _UNDECODED.search(cell):
        raise BadValue(
            "has bytes that are not text in this encoding; name the file's own, "
            "as in --encoding cp1252"
        )
    return cell
