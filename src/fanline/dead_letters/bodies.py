"""Reads a body for a replay or for a person, and applies a JSON patch (RFC 6902) to it. No I/O."""

import copy
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from fanline.errors import FanlineError, UsageError
from fanline.event import Envelope, Malformed, PayloadReference, decode_envelope, encode_envelope
from fanline.text import one_line

PREVIEW_BYTES = 64 * 1024
# What the outbox takes.
_EARLIEST, _LATEST = datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 30, tzinfo=UTC)
MAX_PATCH_BYTES = 1024 * 1024
_MAX_COPIES = 8  # Each can double the document.
_PATCH_ERRORS = (
    jsonpatch.JsonPatchException,
    jsonpointer.JsonPointerException,
    ArithmeticError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
# Decimals keep the digits of the numbers that a patch leaves alone.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Shape(msgspec.Struct, gc=False):
    event_id: str | None = None
    event_type: str | None = None
    key: str | None = None
    seq: int | None = None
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
    shape = Shape(envelope.event_id, envelope.event_type, envelope.key, envelope.seq)
    if envelope.occurred_at is not None:
        if not _EARLIEST <= envelope.occurred_at <= _LATEST:
            shape.flaw = "occurred_at is outside the years 1 to 9999."
            return shape
        shape.occurred_at = envelope.occurred_at.astimezone(UTC)
    if envelope.data_ref is not None:
        names = Envelope(envelope.event_id, envelope.event_type, shape.occurred_at)
        names.key, names.seq = shape.key, shape.seq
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


def read_patch(document: bytes) -> list[dict[str, Any]]:
    example = '[{"op": "replace", "path": "/data/currency", "value": "EUR"}]'
    if len(document) > MAX_PATCH_BYTES:
        raise UsageError(f"The patch is above {MAX_PATCH_BYTES:,} bytes. Split it.")
    try:
        operations = _decode(document)
        if not isinstance(operations, list) or not all(isinstance(o, dict) for o in operations):
            raise ValueError("it is no list of operations")
        jsonpatch.JsonPatch(copy.deepcopy(operations))
        for operation in operations:
            needs = {"remove": "path", "move": "from", "copy": "from"}.get(operation["op"], "value")
            if needs not in operation:
                raise ValueError(f"`{operation['op']}` needs `{needs}`")
    except _PATCH_ERRORS as error:
        raise UsageError(
            f"That is no JSON patch: {one_line(error).rstrip('.')}. Write it like {example}."
        ) from None
    if sum(operation["op"] == "copy" for operation in operations) > _MAX_COPIES:
        raise UsageError(f"A patch may have {_MAX_COPIES} `copy` operations. Split it.")
    return operations


def apply_patch(body: bytes, operations: list[dict[str, Any]]) -> bytes | None:
    """None if the patch changes nothing."""
    try:
        document = _decode(body)
        before = _encode(document)
    except _PATCH_ERRORS:
        raise FanlineError("The body is no JSON. Edit it alone: `fanline dlq edit ID`.") from None
    # One at a time and from a copy: a value that is added becomes part of the document.
    for operation in operations:
        try:
            document = jsonpatch.apply_patch(document, [copy.deepcopy(operation)], in_place=True)
        except _PATCH_ERRORS:
            step = one_line(f"{operation['op']} {operation['path']}")
            raise FanlineError(f"The patch does not fit: `{step}` fails.") from None
    try:
        after = _encode(document)
    except RecursionError:
        raise FanlineError("The patched body is nested too deeply.") from None
    return None if after == before else after
