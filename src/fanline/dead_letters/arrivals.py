"""Turns any message at all into a row that PostgreSQL takes. No I/O."""

import base64
import hashlib
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from fanline.dead_letters.bodies import Shape, shape_of
from fanline.dead_letters.clues import latest_x_death
from fanline.event import MAX_INLINE_BYTES, is_name
from fanline.retry_state import (
    DEATH_HEADER,
    FIRST_DELIVERY,
    REPLAY_HEADER,
    RETRY_STATE_HEADER,
    read_death,
    read_retry_state,
)
from fanline.text import clip, printable
from fanline.topology.layout import Layout

_MAX_CONSUMER_BYTES = 255
_EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)
_CLOCK_SKEW = timedelta(days=1)
# These differ between deliveries of one message.
PER_DELIVERY = ("x-delivery-count", "x-acquired-count")
_PROPERTIES = (
    "content_type", "content_encoding", "priority", "correlation_id", "reply_to", "expiration",
    "message_id", "timestamp", "type", "user_id", "app_id",
)  # fmt: skip


class Arrival(Shape, kw_only=True):
    """A row of `dead_letters`, without its body."""

    consumer: str | None = None
    vip: bool = False
    reason: str = "unknown"
    error_type: str = "Unknown"
    error: str = "It came to the dead-letter queue with no record of a failure."
    place: str = ""
    traceback: str = ""
    attempts: int = 0
    history: list[dict[str, Any]] = []  # noqa: RUF012
    dead_at: datetime | None = None
    replay_id: int | None = None
    headers: dict[str, Any] = {}  # noqa: RUF012
    properties: dict[str, Any] = {}  # noqa: RUF012
    fingerprint: str | None = None

    @property
    def referenced_bytes(self) -> int:
        return max(self.reference.bytes, MAX_INLINE_BYTES) if self.reference else 0


def arrival_of(layout: Layout, routing_key: object, properties: Any, body: bytes) -> Arrival:
    headers = {k: v for k, v in (properties.headers or {}).items() if k not in PER_DELIVERY}
    arrival = Arrival(*msgspec.structs.astuple(shape_of(body)))
    lane, consumer = routing_key, None

    if (state := read_retry_state(headers)) is not FIRST_DELIVERY:
        del headers[RETRY_STATE_HEADER]
        arrival.attempts = state.attempt
        arrival.history = [
            {"attempt": failure.attempt, "at": failure.at, "error": clip(failure.error, 800)}
            for failure in state.history
        ]
    if death := read_death(headers):
        del headers[DEATH_HEADER]
        consumer, arrival.reason, arrival.dead_at = (
            death.consumer,
            death.reason,
            believable(death.at),
        )
        arrival.error_type, arrival.error = clip(death.error_type, 200), clip(death.error, 2000)
        arrival.place = clip(death.place, 400, keep_end=True)
        arrival.traceback = clip(death.traceback, 8000, keep_end=True)
    elif record := latest_x_death(headers):
        # The routing key is the publisher's own here, and so names no lane.
        lane, why = record.get("queue"), clip(str(record.get("reason")), 40)
        arrival.reason, arrival.error_type = "broker", why
        arrival.error = f"RabbitMQ dead-lettered it from {clip(str(lane), 255)}: {why}."
        arrival.dead_at = believable(record.get("time"))

    if isinstance(lane, str) and (owner := layout.owner(lane)):
        consumer, arrival.vip = consumer or owner[0], owner[1]
    if is_name(consumer, _MAX_CONSUMER_BYTES):
        arrival.consumer = consumer
    replay = headers.get(REPLAY_HEADER)
    if isinstance(replay, str) and replay.isascii() and replay.isdigit() and len(replay) < 19:
        arrival.replay_id = int(replay)
    arrival.headers, arrival.properties = described(properties, headers)
    if arrival.event_id is None:
        digest = hashlib.sha256(msgspec.json.encode(arrival))
        digest.update(body)
        arrival.fingerprint = digest.hexdigest()
    return arrival


def described(
    properties: Any, headers: dict[Any, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The headers and the other properties, as jsonb takes them."""
    if headers is None:
        headers = {k: v for k, v in (properties.headers or {}).items() if k not in PER_DELIVERY}
    given = {name: getattr(properties, name) for name in _PROPERTIES}
    return _storable(headers), _storable({k: v for k, v in given.items() if v is not None})


def believable(claimed: object) -> datetime | None:
    """None for one that cannot be true. The time of archiving then stands in."""
    if not isinstance(claimed, datetime):
        return None
    aware = claimed if claimed.tzinfo else claimed.replace(tzinfo=UTC)
    return aware.astimezone(UTC) if _EARLIEST < aware < datetime.now(UTC) + _CLOCK_SKEW else None


def _storable(value: Any) -> Any:
    """jsonb takes no NUL and no bytes, so those become `{"base64": ...}`."""
    if type(value) is str and "\0" not in value:  # Nearly all are.
        return value
    match value:
        case str():
            return _storable(value.encode())
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case dict():
            return {_key(name): _storable(item) for name, item in value.items()}
        case list():
            return [_storable(item) for item in value]
        case None | bool() | float():
            return value
        case int():
            return int(value)
        case datetime():
            return value.isoformat()
        case _:
            return str(value)


@lru_cache(maxsize=256)
def _key(name: str | bytes) -> str:
    return printable(name if isinstance(name, str) else name.decode(errors="backslashreplace"))
