"""Reads any publisher's message as an event: plain JSON, or a CloudEvent in either mode. No I/O."""

import base64
import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from uuid_utils import uuid7

from fanline.amqp.subscription import Received
from fanline.event import (
    MAX_ID_BYTES,
    MAX_KEY_BYTES,
    MAX_PAYLOAD_BYTES,
    MAX_TYPE_BYTES,
    Malformed,
    flaw_of,
    is_name,
)
from fanline.headers import of_the_app
from fanline.services.messages import Sent
from fanline.sources import Source
from fanline.text import one_line

# The outbox takes 8,192, and a retry or a replay adds to them.
_HEADER_BYTES = 6000
# The AMQP binding's two spellings, and those of the HTTP and Kafka bindings, which SDKs lend.
_ATTRIBUTE = re.compile(r"(?:cloudevents[_:]|ce[-_])(\w+)", re.IGNORECASE)
_NO_HEADERS = ("id", "type", "time", "specversion", "datacontenttype", "partitionkey")
_TRACE = ("traceparent", "tracestate")
_EARLIEST, _LATEST = datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 30, tzinfo=UTC)


def event_of(message: Received, source: Source, subscribed: Collection[str]) -> Sent:
    """With its names as they are stored. Raises `Malformed`, and nothing else, for any message."""
    properties = message.properties
    try:
        headers, cloud, data = _parts(message)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"It is neither JSON nor a CloudEvent: {one_line(error)}") from None
    types = [message.key, cloud.get("type"), properties.type]
    fitting = [str(each) for each in types if is_name(each, MAX_TYPE_BYTES)]
    usual = [each for each in fitting if each == cloud.get("type")] or fitting or [source.name]
    event_type = next((each for each in fitting if each in subscribed), usual[0])

    event_id = source.stored(
        _fitted(cloud.get("id") or properties.message_id or str(uuid7()), MAX_ID_BYTES)
    )
    if "source" in cloud:  # A CloudEvent's id is unique only for its own source.
        event_id += f" #{_digest(cloud['source'])[:16]}"
    key = cloud.get("partitionkey")
    headers |= {
        n if n in _TRACE else f"ce-{n}": v for n, v in cloud.items() if n not in _NO_HEADERS
    }
    for name in ("correlation_id", "reply_to", "app_id"):
        headers.setdefault(name, getattr(properties, name))
    return Sent(
        event_id,
        source.stored(event_type),
        _time(cloud.get("time"), properties.timestamp),
        data,
        key=source.stored(_fitted(key, MAX_KEY_BYTES)) if key else None,
        headers=_storable(headers) or None,
    )


def _parts(message: Received) -> tuple[dict[str, Any], dict[str, str], str]:
    """Its own headers, a CloudEvent's attributes, and the data as JSON."""
    given = message.properties.headers or {}
    headers = of_the_app(
        {n: v.isoformat() if isinstance(v, datetime) else v for n, v in given.items()}
    )
    media_type = str(message.properties.content_type or "").lower()
    if media_type.startswith("application/cloudevents"):
        return headers, *_structured(message.body)
    named = {name: found[1].lower() for name in headers if (found := _ATTRIBUTE.fullmatch(name))}
    if "specversion" not in named.values():
        with suppress(ValueError, RecursionError):  # A client may not let its user set the type.
            if b'"specversion"' in message.body:
                return headers, *_structured(message.body)
        return headers, {}, _json(message.body)
    cloud = _checked({attribute: headers.pop(name) for name, attribute in named.items()})
    return headers, cloud, _cloud_data(message.body, media_type)


def _structured(body: bytes) -> tuple[dict[str, str], str]:
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    data, encoded = (fields.pop(name, None) for name in ("data", "data_base64"))
    cloud = _checked(of_the_app({n: msgspec.json.decode(value) for n, value in fields.items()}))
    if data is None and encoded is not None:
        decoded = base64.b64decode(msgspec.json.decode(encoded, type=str), validate=True)
        return cloud, _cloud_data(decoded, cloud.get("datacontenttype", ""))
    return cloud, _json(bytes(data or b"null"))


def _checked(cloud: dict[str, str]) -> dict[str, str]:
    if lacking := [n for n in ("specversion", "id", "source", "type") if not cloud.get(n)]:
        raise ValueError(f"a CloudEvent needs {', '.join(lacking)}")
    return cloud


def _cloud_data(body: bytes, media_type: str) -> str:
    if media_type.startswith("text/") and "json" not in media_type:
        body = msgspec.json.encode(body.decode())
    return _json(body or b"null")


def _json(body: bytes) -> str:
    if len(body) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"its data is above the limit of {MAX_PAYLOAD_BYTES:,} bytes")
    if flaw := flaw_of(text := body.decode("utf-8-sig")):
        raise ValueError(flaw)
    return text


def _fitted(name: str | bytes, max_bytes: int) -> str:
    return name if isinstance(name, str) and is_name(name, max_bytes) else _digest(name)


def _digest(name: str | bytes) -> str:
    return hashlib.sha256(name if isinstance(name, bytes) else name.encode()).hexdigest()


def _time(stated: str | None, timestamp: int | None) -> datetime | None:
    """None for one that cannot be read. The time of its arrival then stands in."""
    with suppress(ValueError, OverflowError, OSError):
        if stated and stated.isdecimal():  # As AMQP 1.0 has it.
            timestamp = int(stated)
        elif stated:
            at = datetime.fromisoformat(stated)
            at = at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
            return at if _EARLIEST <= at <= _LATEST else None
        if timestamp:  # Node's clients are often given milliseconds.
            return datetime.fromtimestamp(timestamp / (1000 if timestamp > 10**11 else 1), UTC)
    return None


def _storable(headers: dict[str, Any]) -> dict[str, str]:
    """Texts that PostgreSQL takes. If they do not all fit, the largest are left out."""
    kept, room = {}, _HEADER_BYTES
    texts = [(n, v) for n, v in headers.items() if isinstance(v, str) and "\0" not in n + v]
    for size, name, value in sorted((len(msgspec.json.encode(each)) + 2, *each) for each in texts):
        if (room := room - size) >= 0:
            kept[name] = value
    return kept
