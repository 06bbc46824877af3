"""An event as a handler sees it, and its envelope on the wire."""

import hashlib
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic

import msgspec

from fanline.errors import UsageError

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Data = TypeVar("Data", default=Any)
else:
    from typing import TypeVar

    Data = TypeVar("Data")

MAX_BIGINT = 2**63 - 1
MAX_ID_BYTES = 128
MAX_TYPE_BYTES = 255
MAX_KEY_BYTES = 255
FROM = " from "
"""Stands between a stored id, type or key and its source, which may add `_SOURCE_BYTES`."""
_SOURCE_BYTES = 300
MAX_PAYLOAD_BYTES = 32 * 1024 * 1024
MAX_INLINE_BYTES = 1024 * 1024
"""A larger payload stays in PostgreSQL and travels as a reference."""


class Event(msgspec.Struct, Generic[Data], frozen=True):
    event_id: str
    event_type: str
    occurred_at: datetime
    data: Data
    attempt: int = 1
    vip: bool = False
    """Whether it came by the vip lane. Pass it on to what you emit in consequence."""
    id_scope: str = ""
    """Keeps the follow-up ids of one consumer, and of one source, apart from another's."""
    headers: dict[str, str] = {}
    key: str | None = None
    source: str | None = None
    """The service or the exchange that it came from. None for this installation's own."""

    def follow_up_id(self, step: object) -> str:
        """An id for an event that this one causes: the same however often the handler runs."""
        consumer, _, origin = self.id_scope.partition(" ")
        named = f"{self.event_id}\0{step}".encode()
        if origin:
            named = f"\0{origin}\0".encode() + named
        digest = hashlib.blake2b(named, digest_size=12, key=consumer.encode()).hexdigest()
        # The parent's first characters keep time-ordered ids close together in an index.
        return f"{self.event_id[:18]}+{digest}"


class Malformed(Exception):
    """A message body is no envelope."""


class InvalidData(Exception):
    """An event's data is not what its handler declared."""


_Number = Annotated[int, msgspec.Meta(ge=0, le=MAX_BIGINT)]


class PayloadReference(msgspec.Struct, frozen=True):
    """Names the outbox row, later the event log's row, that holds a large payload."""

    row: _Number
    bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_PAYLOAD_BYTES)]


class Envelope(msgspec.Struct, omit_defaults=True, gc=False):
    """`data` stays undecoded JSON until a handler wants it."""

    event_id: str
    event_type: str
    occurred_at: datetime | None = None
    data: msgspec.Raw = msgspec.Raw()
    data_ref: PayloadReference | None = None
    key: str | None = msgspec.field(default=None, name="event_key")
    seq: _Number | None = msgspec.field(default=None, name="event_seq")
    """With a key, its place in that key's order."""
    previous: _Number | None = msgspec.field(default=None, name="event_after")
    """The key's number before it, if that is known. It is 0 for the first."""


encode_envelope = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(Envelope).decode
_scan_json = msgspec.json.Decoder(msgspec.Raw).decode


def decode_envelope(body: bytes) -> Envelope:
    """Raises `Malformed`, and nothing else, whatever the bytes."""
    try:
        envelope = _decode_envelope(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(f"The body is no event envelope: {error}") from None
    except RecursionError:
        raise Malformed("The body is nested too deeply.") from None
    if not is_name(envelope.event_id, MAX_ID_BYTES) and not _is_sourced(
        envelope.event_id, MAX_ID_BYTES
    ):
        raise Malformed(f"event_id must be 1 to {MAX_ID_BYTES} bytes of text, without NUL.")
    if not is_name(envelope.event_type, MAX_TYPE_BYTES) and not _is_sourced(
        envelope.event_type, MAX_TYPE_BYTES
    ):
        raise Malformed(f"event_type must be 1 to {MAX_TYPE_BYTES} bytes of text, without NUL.")
    if (key := envelope.key) is not None and not (
        is_name(key, MAX_KEY_BYTES) or _is_sourced(key, MAX_KEY_BYTES)
    ):
        raise Malformed(f"event_key must be 1 to {MAX_KEY_BYTES} bytes of text, without NUL.")
    if not envelope.data and envelope.data_ref is None:
        raise Malformed("The body is no event envelope: the field `data` is missing.")
    if len(envelope.data) > MAX_PAYLOAD_BYTES:
        raise Malformed(f"The payload is above the limit of {MAX_PAYLOAD_BYTES} bytes.")
    if envelope.occurred_at is not None and envelope.occurred_at.tzinfo is None:
        envelope.occurred_at = envelope.occurred_at.replace(tzinfo=UTC)
    return envelope


def _is_sourced(name: str, max_bytes: int) -> bool:
    return FROM in name and is_name(name, max_bytes + _SOURCE_BYTES)


def flaw_of(payload: str) -> str:
    """Why JSON that PostgreSQL accepts would make its envelope malformed; empty if it would not."""
    try:
        _scan_json(payload)
    except msgspec.DecodeError as error:  # Half of a surrogate pair, as in a cut emoji.
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    return ""


def check_consumer_name(name: str) -> None:
    # No dots, so that no consumer's queue can have the name of another's.
    if not isinstance(name, str) or not re.fullmatch(r"(?!amq$)[A-Za-z][\w-]{0,63}", name, re.A):
        raise UsageError(
            f"{name!r:.80} cannot name a consumer. Use up to 64 letters, digits, `-` and `_`, "
            "starting with a letter."
        )


def check_event_type(event_type: str) -> None:
    if not is_name(event_type, MAX_TYPE_BYTES):
        raise UsageError(
            f"{event_type!r:.80} cannot be an event type. Use text of 1 to {MAX_TYPE_BYTES} "
            'bytes, such as "order.paid".'
        )


def is_name(text: object, max_bytes: int) -> bool:
    """Whether PostgreSQL can store and index this as an id or a type."""
    if not isinstance(text, str) or "\0" in text:
        return False
    try:
        return 0 < len(text if text.isascii() else text.encode()) <= max_bytes
    except UnicodeError:
        return False
