"""What a search asks for, and whether a payload has it. No I/O.

PostgreSQL cannot read a field of JSON that has `\\u0000` or half an emoji anywhere. So it only
looks for the text, and the rows that it finds are parsed here.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, Self

from fanline.dead_letters.selection import moment
from fanline.errors import UsageError
from fanline.event import FROM, is_name

MAX_IDS = 100
MAX_FIELDS = 10
_MAX_FILTER_BYTES = 2000
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_decode = json.JSONDecoder(parse_int=Decimal, parse_float=Decimal, strict=False).decode

UNREADABLE = object()
ESCAPED_ANYWAY = r"\\u00(2[0deDE]|3[0-9aA]|[46].|[57][0-9aA]|5[fF])"
"""A character that a `needle` may have, where a writer has escaped it all the same."""


class Field(NamedTuple):
    path: str
    value: str

    @property
    def needles(self) -> list[str]:
        """What any JSON with this value has in it, the rarer one first."""
        number = _NUMBER.fullmatch(self.value)
        names = [name for name in self.path.split(".") if not name.isdecimal()]
        return [number[1] if number else needle(self.value), *map(needle, names[-1:])]

    def is_in(self, data: Any) -> bool:
        return any(is_same(found, self.value) for found in _values_at(data, self.path))

    def is_in_text(self, body: bytes) -> bool:
        """For a body that is no JSON: it has the field's name and the value."""
        value = rb"(?<![A-Za-z0-9])%s(?![A-Za-z0-9])" % re.escape(self.value.encode())
        return self.path.rpartition(".")[2].encode() in body and bool(re.search(value, body))


@dataclass(frozen=True, kw_only=True)
class Search:
    """The events that match every field that is given. Its names may be plain or stored."""

    event_ids: tuple[str, ...] = ()
    key: str | None = None
    event_type: str | None = None
    fields: tuple[Field, ...] = ()
    since: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if len(self.event_ids) > MAX_IDS or len(self.fields) > MAX_FIELDS:
            raise UsageError(f"Give at most {MAX_IDS} ids and {MAX_FIELDS} fields.")
        parts = [part for field in self.fields for part in field]
        for text in (*self.event_ids, self.key, self.event_type, *parts):
            # An empty one is most likely an unset shell variable, and must not mean "all".
            if text is not None and not is_name(text, _MAX_FILTER_BYTES):
                raise UsageError(
                    f"{text!r:.40} is no filter. Give 1 to {_MAX_FILTER_BYTES} bytes of UTF-8 text."
                )
        if self.since and self.until and self.since > self.until:
            raise UsageError("The time window ends before it begins. Swap `since` and `until`.")

    @classmethod
    def parse(
        cls,
        event_ids: Iterable[str],
        key: str | None,
        event_type: str | None,
        where: Iterable[str],
        since: str | None,
        until: str | None,
    ) -> Self:
        """From a user's options."""
        fields = []
        for condition in where:
            path, is_equal, value = condition.partition("=")
            if not (path and is_equal and value):
                raise UsageError(
                    f"{condition!r:.60} is no condition. Write FIELD=VALUE, such as order.id=7."
                )
            fields.append(Field(path, value))
        return cls(
            event_ids=tuple(dict.fromkeys(event_ids)),
            key=key,
            event_type=event_type,
            fields=tuple(fields),
            since=None if since is None else moment(since),
            until=None if until is None else moment(until),
        )

    @property
    def values(self) -> list[str]:
        return [*filter(None, [self.key]), *(each.value for each in self.fields)]

    @property
    def identifying_value(self) -> str | None:
        """The only key or field's value. Of several, each alone may be anybody's, as `paid` is."""
        values = set(self.values)
        return values.pop() if len(values) == 1 and not self.event_ids else None

    @property
    def is_bounded(self) -> bool:
        """By a type or a time."""
        return bool(self.event_type or self.since or self.until)

    def has_fields(self, body: bytes, *documents: Any) -> bool:
        """Whether one of the documents, which were read from that body, has them all."""
        return any(
            all(f.is_in_text(body) if each is UNREADABLE else f.is_in(each) for f in self.fields)
            for each in documents
        )


def plain_key(key: str | None, source: str | None) -> str | None:
    return key.removesuffix(FROM + source) if key and source else key


def needle(text: str) -> str:
    """Its longest part that JSON's writers have no cause to escape."""
    return str(max(re.findall("[A-Za-z0-9@._: -]+", text), key=len, default=""))


def read(body: bytes) -> Any:
    try:
        return _decode(body.decode(errors="replace"))
    except (ValueError, ArithmeticError, RecursionError):
        return UNREADABLE


def is_same(found: Any, value: str) -> bool:
    """A user cannot know whether an id was written as a number or as text, so 7 finds both."""
    if isinstance(found, Decimal):
        return bool(_NUMBER.fullmatch(value)) and found == Decimal(value)
    return value == (json.dumps(found) if found is None or isinstance(found, bool) else found)


def _values_at(data: Any, path: str) -> Iterator[Any]:
    """A list stands for each of its items, unless the path numbers one. A name may have dots."""
    left: list[tuple[Any, str | None]] = [(data, path)]
    while left:
        value, rest = left.pop()
        if isinstance(value, list):
            left += [(item, rest) for item in value]
            value = {str(n): item for n, item in enumerate(value)} if rest else {}
        if rest is None:
            yield value
        elif isinstance(value, dict):
            for end in (dot.start() for dot in re.finditer(r"\.|\Z", rest)):
                if rest[:end] in value:
                    left.append((value[rest[:end]], rest[end + 1 :] or None))
