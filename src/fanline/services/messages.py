"""The messages between services, as docs/reference/service-messages.md describes them. No I/O."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from fanline.amqp.publisher import Message
from fanline.amqp.subscription import Received
from fanline.errors import FanlineError
from fanline.event import MAX_BIGINT
from fanline.sources import NAMESPACE
from fanline.store.parcels import Parcel
from fanline.store.sources import MAX_REQUESTS
from fanline.text import one_line

VERSION = 1
PARCEL = "parcel"
PART_BYTES = 1024 * 1024
MAX_PARTS = 256
_MAX_TYPES = 10_000
_YEARS = range(1900, 3000)

_Name = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]{1,255}\Z")]
_Names = Annotated[list[_Name], msgspec.Meta(max_length=_MAX_TYPES)]
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Unreadable(FanlineError):
    """A message of another version, or none of these at all."""


class _Control(msgspec.Struct, kw_only=True):
    """Fields that a reader does not know are skipped, so adding one needs no new version."""

    key: ClassVar[str]
    version: int = VERSION

    def to(self, exchange: str) -> Message:
        return Message(exchange, self.key, msgspec.json.encode(self))


class Knock(_Control):
    key = "knock"
    service: Annotated[str, msgspec.Meta(min_length=1, pattern=rf"^{NAMESPACE}\Z")]


class HistoryRequest(msgspec.Struct):
    id: _Name
    consumer: _Name
    type: _Name
    since: _Time
    until: _Time


class Receipt(_Control):
    key = "receipt"
    now: _Time
    types: Annotated[dict[_Name, _Time], msgspec.Meta(max_length=_MAX_TYPES)]
    stored: _Name
    idle: bool
    ordered: bool = True
    history: Annotated[list[HistoryRequest], msgspec.Meta(max_length=MAX_REQUESTS)] = []

    def __post_init__(self) -> None:
        if any(time.year not in _YEARS for time in (self.now, *self.types.values())):
            raise ValueError(f"its clock is not in the years {_YEARS[0]} to {_YEARS[-1]}")


class Answer(_Control):
    key = "answer"
    sending: _Names
    refused: _Names
    served: _Names
    waiting: Annotated[int, msgspec.Meta(ge=0, le=MAX_BIGINT)]


class Part(msgspec.Struct, kw_only=True):
    """The headers of a piece of a parcel."""

    version: int = VERSION
    id: _Name
    after: _Name
    part: Annotated[int, msgspec.Meta(ge=0, lt=MAX_PARTS)]
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTS)]


class Sent(msgspec.Struct, gc=False):
    """An event in a parcel, or on its way into the outbox. `data` is JSON, as text."""

    id: str
    type: str
    at: datetime | None
    data: str
    key: str | None = None
    vip: bool = False
    headers: dict[str, Any] | None = None
    consumer: str | None = None


class _Versioned(msgspec.Struct):
    version: int


Kind = TypeVar("Kind", Knock, Receipt, Answer)
_decode_events = msgspec.json.Decoder(list[Sent]).decode


def read(message: Received, kind: type[Kind]) -> Kind:
    try:
        if len(message.body) > 4 * PART_BYTES:
            raise ValueError("it is too large")
        _require_version(msgspec.json.decode(message.body, type=_Versioned).version)
        return msgspec.json.decode(message.body, type=kind)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"Its {kind.key} cannot be read: {one_line(error)}.") from None


def parts_of(parcel: Parcel, exchange: str) -> list[Message]:
    """No message is above RabbitMQ's limit, however large an event is."""
    starts = range(0, len(parcel.body), PART_BYTES)
    parts = [
        Part(id=parcel.id, after=parcel.after, part=n, parts=len(starts))
        for n in range(len(starts))
    ]
    return [
        Message(exchange, PARCEL, parcel.body[at : at + PART_BYTES], msgspec.to_builtins(part))
        for at, part in zip(starts, parts, strict=True)
    ]


def read_part(message: Received) -> Part:
    headers = message.properties.headers or {}
    try:
        _require_version(headers.get("version"))
        return msgspec.convert({name: headers.get(name) for name in Part.__struct_fields__}, Part)
    except ValueError as error:
        raise Unreadable(f"Its parcel cannot be read: {one_line(error)}.") from None


def read_events(body: bytes) -> list[Sent]:
    try:
        return _decode_events(body)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"Its parcel cannot be read: {one_line(error)}.") from None


def _require_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(f"it has version {version!r:.20}, and this fanline reads {VERSION}")
