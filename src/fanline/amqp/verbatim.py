"""A message's properties as the bytes that they came in, to move it without understanding it.

pika discards a message whose headers nest deeply, and changes the types of odd values when it
encodes them again.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import pika.spec
from pika.exceptions import InvalidFrameError
from pika.spec import BasicProperties

# The properties in wire order, each with its size. The others start with a length of one byte.
_NAMES = (
    "CONTENT_TYPE CONTENT_ENCODING HEADERS DELIVERY_MODE PRIORITY CORRELATION_ID REPLY_TO "
    "EXPIRATION MESSAGE_ID TIMESTAMP TYPE USER_ID APP_ID CLUSTER_ID"
)
_PROPERTY_BYTES = {"DELIVERY_MODE": 1, "PRIORITY": 1, "TIMESTAMP": 8}
# An expiration would run out on the way, and RabbitMQ refuses another login's user id.
_DROPPED = ("EXPIRATION", "USER_ID")
# Header values by type tag. The others start with a length of four bytes.
_VALUE_BYTES = {
    tag: size
    for tags, size in {b"V": 0, b"tbB": 1, b"sUu": 2, b"Iif": 4, b"D": 5, b"lLdT": 8}.items()
    for tag in tags
}


class Verbatim(BasicProperties):
    wire: bytes | None = None

    def decode(self, encoded: bytes, offset: int = 0) -> "Verbatim":
        self.wire = bytes(encoded[offset:])
        with suppress(InvalidFrameError):
            super().decode(encoded, offset)
        return self

    def encode(self) -> list[bytes]:
        return super().encode() if self.wire is None else [self.wire]

    def for_republishing(self, dropped_headers: tuple[bytes, ...]) -> "Verbatim":
        assert self.wire is not None
        wire, at = self.wire, 2
        flags, kept = int.from_bytes(wire[:2]), []
        for name in _NAMES.split():
            if not flags & (flag := getattr(self, f"FLAG_{name}")):
                continue
            if name == "HEADERS":
                end = at + 4 + int.from_bytes(wire[at : at + 4])
                table = b"".join(_entries(wire[at + 4 : end], dropped_headers))
                kept.append(len(table).to_bytes(4) + table)
            else:
                end = at + _PROPERTY_BYTES.get(name, 1 + wire[at])
                if name in _DROPPED:
                    flags &= ~flag
                else:
                    kept.append(wire[at:end])
            at = end
        copy = Verbatim()
        copy.wire = flags.to_bytes(2) + b"".join(kept)
        return copy


@contextmanager
def verbatim_properties() -> Iterator[None]:
    """Deliveries inside the block have `Verbatim` properties. pika has no finer switch."""
    classes = cast(dict[int, Any], pika.spec.props)
    before, classes[BasicProperties.INDEX] = classes[BasicProperties.INDEX], Verbatim
    try:
        yield
    finally:
        classes[BasicProperties.INDEX] = before


def _entries(table: bytes, dropped: tuple[bytes, ...]) -> Iterator[bytes]:
    at = 0
    while at < len(table):
        tag_at = at + 1 + table[at]
        size = _VALUE_BYTES.get(table[tag_at])
        if size is None:
            size = 4 + int.from_bytes(table[tag_at + 1 : tag_at + 5])
        if table[at + 1 : tag_at] not in dropped:
            yield table[at : tag_at + 1 + size]
        at = tag_at + 1 + size
