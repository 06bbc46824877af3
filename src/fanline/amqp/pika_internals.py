"""All that fanline takes from pika beyond its public API. Check it at each upgrade of pika.

Frames of the common message are read and written here, since pika's general path cost more than
all else in a worker. `Verbatim` keeps the properties of a message that is only moved.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, cast

from pika import frame, spec
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.channel import Channel
from pika.exceptions import AMQPError, StreamLostError

OnDelivery = Callable[[int, bool, Mapping[Any, Any] | None, bytes], None]
"""Takes the delivery tag, whether it is a redelivery, the headers and the body."""
Outgoing = tuple[str, str, bytes, Mapping[Any, Any] | None, spec.BasicProperties | None]
"""The exchange, the routing key, the body, and the headers or else all properties."""

_FRAME = struct.Struct(">BHI")
_TAG = struct.Struct(">Q?")
# A content header up to its property flags.
_HEADER = struct.Struct(">BHI4xQH")
_DELIVER = spec.Basic.Deliver.INDEX.to_bytes(4)
_BASIC_CLASS = struct.pack(">H2x", spec.Basic.INDEX)
_END = bytes([spec.FRAME_END])
# The properties in wire order, each with its size. The others start with a length of one byte.
_PROPERTIES = (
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


class FastConnection(AsyncioConnection):
    """Leaves a delivery to pika if it has headers or several body frames, or spans two reads."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.consumers: dict[int, tuple[Channel, OnDelivery]] = {}
        """By channel number, for the channels that have one consumer."""
        self._unread = b""
        """Too little to tell a frame's size."""
        self._owed = 0
        """The bytes that are still to come of a frame that pika reads."""
        super().__init__(*arguments, **options)

    def publish(self, channel: Channel, messages: Iterable[Outgoing]) -> None:
        """Buffers them as mandatory."""
        number, longest = channel.channel_number, self._body_max_length
        frames: list[bytes] = []
        for exchange, key, body, headers, own in messages:
            route = _publish_frame(number, exchange, key)
            if own is None:
                properties = _properties(headers) if headers else _PLAIN
            else:
                properties = b"".join(own.encode())
            header = _BASIC_CLASS + len(body).to_bytes(8) + properties
            frames += route, _FRAME.pack(spec.FRAME_HEADER, number, len(header)), header, _END
            for start in range(0, len(body), longest):
                part = body[start : start + longest]
                frames += _FRAME.pack(spec.FRAME_BODY, number, len(part)), part, _END
        self._output_marshaled_frames([b"".join(frames)])

    def abort(self) -> None:
        """pika has no public way to drop a connection whose peer is silent."""
        if not self.is_closed:
            with suppress(AMQPError, AssertionError):
                self._terminate_stream(StreamLostError("dropped"))

    def _on_data_available(self, data_in: bytes) -> None:
        data, start = self._unread + data_in, 0
        while len(data) - start >= (1 if self._owed else _FRAME.size):
            if not self._owed:
                kind, number, size = _FRAME.unpack_from(data, start)
                end = start + _FRAME.size + size + 1
                if kind == spec.FRAME_METHOD and (after := self._deliver(number, data, start, end)):
                    self.bytes_received += after - start  # The heartbeat's check goes by it.
                    start = after
                    continue
                self._owed = end - start
            part = data[start : start + self._owed]
            start += len(part)
            self._owed -= len(part)
            super()._on_data_available(part)
        self._unread = data[start:]

    def _deliver(self, number: int, data: bytes, method: int, header: int) -> int:
        """Hands on the message whose method frame starts there. Returns its end, or else 0."""
        if number not in self.consumers or not data.startswith(_DELIVER, method + _FRAME.size):
            return 0
        try:
            kind, on_channel, size, body_size, flags = _HEADER.unpack_from(data, header)
            body = header + _FRAME.size + size + 1
            body_frame = _FRAME.unpack_from(data, body)
        except struct.error:
            return 0
        end: int = body + _FRAME.size + body_size
        channel, on_delivery = self.consumers[number]
        if (
            (kind, on_channel) != (spec.FRAME_HEADER, number)
            or flags & spec.BasicProperties.FLAG_HEADERS
            or body_frame != (spec.FRAME_BODY, number, body_size)
            or end >= len(data)
            or not channel.is_open
        ):
            return 0
        consumer_tag = method + _FRAME.size + len(_DELIVER)
        tag, redelivered = _TAG.unpack_from(data, consumer_tag + 1 + data[consumer_tag])
        on_delivery(tag, redelivered, None, data[body + _FRAME.size : end])
        return end + 1


@lru_cache(maxsize=256)
def _publish_frame(channel_number: int, exchange: str, key: str) -> bytes:
    method = spec.Basic.Publish(exchange=exchange, routing_key=key, mandatory=True)
    return frame.Method(channel_number, method).marshal()


def _properties(headers: Mapping[Any, Any] | None) -> bytes:
    properties = spec.BasicProperties(
        content_type="application/json",
        delivery_mode=spec.PERSISTENT_DELIVERY_MODE,
        headers=None if headers is None else {**headers},
    )
    return b"".join(properties.encode())


_PLAIN = _properties(None)


class Verbatim(spec.BasicProperties):
    """pika discards a message whose headers nest deeply, and changes the types of odd values."""

    wire: bytes | None = None

    @classmethod
    def of(cls, wire: bytes) -> "Verbatim":
        """To publish. Only `decode` fills in the fields."""
        properties = cls()
        properties.wire = wire
        return properties

    def decode(self, encoded: bytes, offset: int = 0) -> "Verbatim":
        self.wire = bytes(encoded[offset:])
        with suppress(Exception):  # Whatever pika cannot read, the bytes are kept.
            super().decode(encoded, offset)
        return self

    def encode(self) -> list[bytes]:
        return super().encode() if self.wire is None else [self.wire]

    def for_republishing(self, dropped_headers: tuple[bytes, ...]) -> "Verbatim":
        return self.without(dropped_headers, _DROPPED)

    def without(self, headers: tuple[bytes, ...], properties: tuple[str, ...] = ()) -> "Verbatim":
        """The property HEADERS goes only if no header is left."""
        assert self.wire is not None
        wire, at = self.wire, 2
        flags, kept = int.from_bytes(wire[:2]), []
        for name in _PROPERTIES.split():
            if not flags & (flag := getattr(self, f"FLAG_{name}")):
                continue
            if name == "HEADERS":
                end = at + 4 + int.from_bytes(wire[at : at + 4])
                table = wire[at + 4 : end]
                if any(header in table for header in headers):
                    table = b"".join(_entries(table, headers))
                if table or name not in properties:
                    kept.append(len(table).to_bytes(4) + table)
                else:
                    flags &= ~flag
            else:
                end = at + _PROPERTY_BYTES.get(name, 1 + wire[at])
                if name in properties:
                    flags &= ~flag
                else:
                    kept.append(wire[at:end])
            at = end
        return Verbatim.of(flags.to_bytes(2) + b"".join(kept))


_verbatim_blocks = 0


@contextmanager
def verbatim_properties() -> Iterator[None]:
    """Deliveries inside the block have `Verbatim` properties. pika has no finer switch.

    The blocks of several tasks may end in any order.
    """
    global _verbatim_blocks
    classes = cast(dict[int, Any], spec.props)
    classes[Verbatim.INDEX] = Verbatim
    _verbatim_blocks += 1
    try:
        yield
    finally:
        _verbatim_blocks -= 1
        if not _verbatim_blocks:
            classes[Verbatim.INDEX] = spec.BasicProperties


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
