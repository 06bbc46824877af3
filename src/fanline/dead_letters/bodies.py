"""Reads a body: for what a replay needs to know of it, and for a person."""

from datetime import UTC, datetime

import msgspec

from fanline.event import Envelope, Malformed, PayloadReference, decode_envelope, encode_envelope
from fanline.text import one_line

PREVIEW_BYTES = 64 * 1024
# What the outbox takes.
_EARLIEST, _LATEST = datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 30, tzinfo=UTC)


class Shape(msgspec.Struct, gc=False):
    event_id: str | None = None
    event_type: str | None = None
    occurred_at: datetime | None = None
    data_from: int | None = None
    data_bytes: int | None = None
    flaw: str | None = None
    reference: PayloadReference | None = None
    head: str | None = None
    """With a reference: the text before the payload in a body that holds it."""


def shape_of(body: bytes) -> Shape:
    try:
        envelope = decode_envelope(body)
    except Malformed as error:
        return Shape(flaw=one_line(error))
    shape = Shape(envelope.event_id, envelope.event_type)
    if envelope.occurred_at is not None:
        if not _EARLIEST <= envelope.occurred_at <= _LATEST:
            shape.flaw = "occurred_at is outside the years 1 to 9999."
            return shape
        shape.occurred_at = envelope.occurred_at.astimezone(UTC)
    if envelope.data_ref is not None:
        names = Envelope(envelope.event_id, envelope.event_type, shape.occurred_at)
        shape.head = encode_envelope(names).decode().removesuffix("}") + ',"data":'
        shape.reference = envelope.data_ref
        shape.flaw = "The payload that it refers to is not in the event log."
    elif body.isascii() or text_of(bytes(envelope.data)) is not None:
        # An earlier match is as good as the field itself: the bytes are the same.
        shape.data_from, shape.data_bytes = body.index(envelope.data) + 1, len(envelope.data)
    else:
        shape.flaw = "Its data is not UTF-8."
    return shape


def text_of(body: bytes) -> str | None:
    try:
        return body.decode()
    except UnicodeError:
        return None


def indented(body: bytes) -> bytes:
    """For a person to read. What is no JSON stays as it is."""
    if len(body) > PREVIEW_BYTES:  # Deep nesting would multiply its size.
        return body
    try:
        return msgspec.json.format(body) + b"\n"
    except (ValueError, RecursionError):
        return body
