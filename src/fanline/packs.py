"""Many events in one message, which is how a backlog travels to a lane. No I/O.

Most of the broker's work is for each message, whatever its size.
"""

import copy
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import msgspec

from fanline.event import MAX_BIGINT

if TYPE_CHECKING:
    from fanline.amqp.subscription import Received

CONTENT_TYPE = "application/vnd.fanline.pack+json"
START = b'{"pack":'
"""How its body begins. A worker's fast path sees no content type."""
MAX_EVENTS = 250
MAX_BYTES = 64 * 1024
_MAX_HEADER_NAME_BYTES = 255  # AMQP's, which a member meets when it goes on alone.


class Pack(msgspec.Struct, omit_defaults=True):
    id: Annotated[int, msgspec.Meta(ge=0, le=MAX_BIGINT)] = msgspec.field(name="pack")
    """That of its first event's row."""
    due_at: Annotated[datetime, msgspec.Meta(tz=True)]
    """When the last of them was due. A failure that was recorded earlier is another copy's."""
    events: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1, max_length=MAX_EVENTS)]
    """Each is the body that it would have alone."""
    headers: dict[int, dict[str, str]] = {}
    """By the position of the event."""

    @property
    def members(self) -> list[tuple[bytes, dict[str, str] | None]]:
        return [(bytes(body), self.headers.get(n)) for n, body in enumerate(self.events)]


encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Pack).decode


def decode(body: bytes) -> Pack | None:
    """None for any other message."""
    if not body.startswith(START) or len(body) > 4 * MAX_BYTES:
        return None
    try:
        pack = _decode(body)
    except (ValueError, RecursionError):
        return None
    names = (name for headers in pack.headers.values() for name in headers)
    return pack if all(len(name.encode()) <= _MAX_HEADER_NAME_BYTES for name in names) else None


def unpacked(message: "Received") -> list["Received"]:
    """Each event as a message of its own, with the pack's headers too. The last has the tag."""
    if (pack := decode(message.body)) is None:
        return [message]
    members = []
    for body, headers in pack.members:
        properties = copy.copy(message.properties)
        properties.content_type = "application/json"
        properties.headers = (headers or {}) | (properties.headers or {})
        members.append(message._replace(tag=0, properties=properties, body=body))
    return [*members[:-1], members[-1]._replace(tag=message.tag)]


def size_for(capacity: int) -> int:
    """A pack goes to one worker, so it has at most half of what that can run at once."""
    return min(max(capacity // 2, 1), MAX_EVENTS)
