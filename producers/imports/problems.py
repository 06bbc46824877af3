"""The two ways in which input can be wrong: one row is, or the file as a whole."""

from typing import NamedTuple

from fanline.errors import FanlineError
from fanline.text import clip

_SHOWN_BYTES = 60


class Rejection(NamedTuple):
    line: int
    reason: str


class BadValue(Exception):
    """Rejects one row. The message goes on from the field's name, as in `is missing`."""


class Unreadable(FanlineError):
    """Stops the import: reading on would be a guess, or is impossible."""


def quoted(value: str) -> str:
    """A value from the file, short and safe enough for a message."""
    if len(value) > _SHOWN_BYTES or not (value.isascii() and value.isalnum()):
        value = clip(value, _SHOWN_BYTES).replace("\n", "\\n")
    return f'"{value}"'
