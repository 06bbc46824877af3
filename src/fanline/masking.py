"""Keeps the values of sensitive fields and headers from being shown. No I/O.

A body is scanned and not parsed, so that one which is cut or malformed is masked too.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from fanline.errors import FanlineError

MASK = "[masked]"
Hide = Callable[[str], str]

# In lower case and without signs, as all names are compared.
_ANYWHERE = ("password", "passwd", "passphrase", "secret", "authorization", "privatekey")
_AT_THE_END = ("apikey", "cookie", "credential", "cardnumber", "creditcard")
# Not `max_tokens` or `secretary`.
_USUAL = re.compile(
    f"(?:{'|'.join(_ANYWHERE)})(?!ar[iy])|(?:{'|'.join(_AT_THE_END)})s?$|token$|^(?:cvv|cvc|ssn)$"
)
_SIGNS = b"-_. "
_SHORTEST_VALUE = 3
_MOST_VALUES = 1000
_LONGEST_TEXT = 100_000  # Far more than is ever shown.

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)'
_KEY_OR_STRING = re.compile(rb"(%s)(\s*+:\s*+)?" % _STRING, re.DOTALL)
_TOKEN = re.compile(rb'%s|[\[\]{}]|[^\s,:"\[\]{}]+' % _STRING, re.DOTALL)
_ANY_MASK = b"[masked"
_KEY_IN_ANY_PIECE = re.compile(rb'"(?:[^"\\]|\\.){0,1000}+(?="\s*:)')
# As a repr, a query, PostgreSQL or an HTTP header writes them. `InvalidToken: …` is none of these.
_NAME_IN_TEXT = re.compile(
    r"(?<![\w-])([\w-]{1,64})(?:\\?[\"'] *: *|=|\)=\(|: (?:Bearer|Basic|Token) "
    r"|(?i:(?<=password)|(?<=cookie)|(?<=authorization)): )"
)
_VALUE_IN_TEXT = re.compile(
    r"""b?(\\?["'])(?:(?!\1)(?:\\.|[^\n]))*+\1?|[\[{][^\n\]}]*+[\]}]?|[^\s,;&)}\]]+"""
)


class Masks:
    """The usual names, and those that the apps have added."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = {_plain(name) for name in names}
        stems = (*_ANYWHERE, *_AT_THE_END, "token", "cvv", "cvc", "ssn", *self._names)
        self._stems = [stem.encode() for stem in stems]

    def covers(self, name: str) -> bool:
        return (plain := _plain(name)) in self._names or bool(_USUAL.search(plain))

    def in_body(self, body: bytes) -> bytes:
        """Each value becomes a numbered mask, which `restore` can undo."""
        parts, shown = list[bytes](), 0
        for number, (_, start, end) in enumerate(self._spans(body), 1):
            parts += body[shown:start], b'"[masked %d]"' % number
            shown = end
        return b"".join([*parts, body[shown:]])

    def restore(self, edited: bytes, stored: bytes) -> bytes:
        """Puts the stored body's values in place of the masks that an edit has kept."""
        if _ANY_MASK not in edited:
            return edited
        values = {
            (name, b'"[masked %d]"' % number): stored[start:end]
            for number, (name, start, end) in enumerate(self._spans(stored), 1)
        }
        parts, kept = list[bytes](), 0
        for name, start, end in self._spans(edited):
            parts += edited[kept:start], values.get((name, edited[start:end]), edited[start:end])
            kept = end
        restored = b"".join([*parts, edited[kept:]])
        if restored.count(_ANY_MASK) > stored.count(_ANY_MASK):
            raise FanlineError(
                "The new body has a mask that was changed or moved, or is from another letter. "
                "Write the real value there."
            )
        return restored

    def in_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: MASK if self.covers(name) else value for name, value in fields.items()}

    def in_text(self, text: str, values: Iterable[str] = ()) -> str:
        """Masks these values wherever they stand, and whatever follows a sensitive name."""
        text = text[:_LONGEST_TEXT]
        for value in values:
            if value.isdecimal():  # Not as a part of a longer number.
                text = re.sub(rf"(?<!\d){value}(?!\d)", MASK, text)
            else:
                text = text.replace(value, MASK)
        parts, shown = list[str](), 0
        for name in _NAME_IN_TEXT.finditer(text):
            is_due = name.start() >= shown and self.covers(name[1])
            given = _VALUE_IN_TEXT.match(text, name.end()) if is_due else None
            if given and "[masked" not in given[0][:10]:
                parts += text[shown : name.end()], MASK
                shown = given.end()
        return "".join([*parts, text[shown:]])

    def hiding(self, events: Iterable[tuple[bytes, Mapping[Any, Any] | None]]) -> Hide:
        """`in_text` for an error that may quote these events, each a body and its headers."""
        found: list[Any] = []
        for body, headers in events:
            found += [value for name, value in (headers or {}).items() if self.covers(str(name))]
            for _, start, end in self._spans(body):
                with suppress(ValueError, RecursionError):
                    found.append(msgspec.json.decode(body[start:end]))
        values: set[str] = set()
        while found and len(values) < _MOST_VALUES:
            match value := found.pop():
                case dict() | list():
                    found += value.values() if isinstance(value, dict) else value
                case str() | int() | float() if not isinstance(value, bool):
                    text = str(value)
                    values |= {text, repr(text)[1:-1], text.removeprefix("Bearer ")}
        long_enough = (value for value in values if len(value) >= _SHORTEST_VALUE)
        return partial(self.in_text, values=sorted(long_enough, key=len, reverse=True))

    def names_one(self, piece: bytes) -> bool:
        """Whether any piece of a body has a sensitive name, with a value after it."""
        if not self.may_be_in(piece):
            return False
        keys = (_name_in(key + b'"') for key in _KEY_IN_ANY_PIECE.findall(piece))
        return any(map(self.covers, chain(keys, _NAME_IN_TEXT.findall(piece.decode("latin-1")))))

    def may_be_in(self, data: bytes) -> bool:
        """Quick, and true of any piece of a body that has such a name."""
        plain = data.lower().translate(None, _SIGNS)
        return b"\\u" in data or not data.isascii() or any(stem in plain for stem in self._stems)

    def _spans(self, body: bytes) -> Iterator[tuple[str, int, int]]:
        """Each sensitive field's name, and where its value starts and ends."""
        at = 0 if self.may_be_in(body) else len(body)
        while found := _KEY_OR_STRING.search(body, at):
            start = at = found.end()
            if found[2] and len(found[1]) < 1000 and self.covers(name := _name_in(found[1])):
                at = _end_of_value(body, start)
                if body[start:at] not in (b"", b"null"):
                    yield name, start, at


def _plain(name: str) -> str:
    return name.casefold().encode(errors="replace").translate(None, _SIGNS).decode()


def _name_in(key: bytes) -> str:
    try:
        return msgspec.json.decode(key, type=str)
    except ValueError:
        return key[1:-1].decode(errors="replace")


def _end_of_value(body: bytes, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(body, start):
        depth += (token[0] in (b"[", b"{")) - (token[0] in (b"]", b"}"))
        if depth <= 0:
            return token.end() if depth == 0 else start
    return len(body)
