"""The one way that fanline publishes: persistent, mandatory, and with pipelined confirms."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

from pika import BasicProperties
from pika.spec import Basic

from fanline.amqp.transport import Channel, Connection, Node, first_node, first_of
from fanline.errors import ServerAway
from fanline.settings import Settings

CONFIRM_SECONDS = 20


class Message(NamedTuple):
    exchange: str
    key: str
    body: bytes
    headers: Mapping[Any, Any] | None = None
    properties: BasicProperties | None = None
    """In place of fanline's usual ones, and of `headers`."""


class Answer(Enum):
    TAKEN = auto()
    """Every queue that it was routed to has it safely."""
    REFUSED = auto()
    """One of them is full or failed. The others may have it."""
    RETURNED = auto()
    """It was routed to no queue."""


class Blocked(ServerAway):
    """The broker has a memory or disk alarm, and takes no messages until it ends."""


@dataclass(eq=False)
class _Batch:
    messages: Sequence[Message]
    answers: list[Answer]
    unanswered: int
    answered: asyncio.Future[None]

    @cached_property
    def positions(self) -> dict[tuple[str, str, bytes], list[int]]:
        found = defaultdict(list)
        for position, message in enumerate(self.messages):
            found[message[:3]].append(position)
        return found


class _Confirms:
    """Matches one channel's confirms and returns to the messages that wait for them."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._last_tag = 0
        self._waiting: dict[int, tuple[_Batch, int]] = {}
        self._open: set[_Batch] = set()

    def send(self, messages: Sequence[Message]) -> _Batch:
        answered = asyncio.get_running_loop().create_future()
        batch = _Batch(messages, [Answer.TAKEN] * len(messages), len(messages), answered)
        self._open.add(batch)
        self.channel.publish(messages)
        for position in range(len(messages)):
            self._last_tag += 1
            self._waiting[self._last_tag] = (batch, position)
        return batch

    def on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        refused = isinstance(frame.method, Basic.Nack)
        tags = [last]
        if frame.method.multiple:
            tags = list(range(next(iter(self._waiting), last), last + 1))
        for tag in tags:
            if tag in self._waiting:
                batch, position = self._waiting.pop(tag)
                if refused:
                    batch.answers[position] = Answer.REFUSED
                batch.unanswered -= 1
                if not batch.unanswered:
                    self._open.remove(batch)
                    batch.answered.set_result(None)

    def on_return(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        # A return has no tag, and an ack follows it. Equal messages all count as returned.
        returned = (method.exchange, method.routing_key, body)
        for batch in self._open:
            for position in batch.positions.get(returned, ()):
                batch.answers[position] = Answer.RETURNED


class Publisher:
    """Has a connection of its own, since an alarm would otherwise hold up acknowledgements too."""

    def __init__(self, settings: Settings, *, heartbeat: int = 15) -> None:
        self._settings = settings
        self._heartbeat = heartbeat
        self._connecting = asyncio.Lock()
        self._confirms: _Confirms | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def publish(self, messages: Sequence[Message]) -> list[bool]:
        """As `offer`, and for each message whether it was taken."""
        return [answer is Answer.TAKEN for answer in await self.offer(messages)]

    async def offer(self, messages: Sequence[Message]) -> list[Answer]:
        """What became of each message. After `ServerAway` none is certain.

        All are buffered at once, so the caller bounds their size.
        """
        if not messages:
            return []
        confirms = await self.ready()
        channel, batch = confirms.channel, confirms.send(messages)
        await first_of(batch.answered, channel.ended, seconds=CONFIRM_SECONDS)
        if batch.answered.done():
            return batch.answers
        if channel.ended.done():
            raise channel.ended.result()
        # A blocked connection is kept: each new one would send the same messages again.
        _require_unblocked(channel.connection)
        raise channel.connection.abandon(f"no confirm in {CONFIRM_SECONDS} s")

    async def ready(self) -> _Confirms:
        """Connects if need be, and then returns a new object. Raises `Blocked` during an alarm."""
        async with self._connecting:
            if self._confirms is None or not self._confirms.channel.raw.is_open:
                await self._close()
                self._confirms = await first_node(self._settings, self._heartbeat, _connect)
            _require_unblocked(self._confirms.channel.connection)
            return self._confirms

    async def _close(self) -> None:
        confirms, self._confirms = self._confirms, None
        if confirms is not None:
            await confirms.channel.connection.close()


async def _connect(node: Node) -> _Confirms:
    connection = await Connection.open(node)
    try:
        channel = await connection.channel()
        confirms = _Confirms(channel)
        channel.raw.add_on_return_callback(confirms.on_return)
        await channel.call(channel.raw.confirm_delivery, confirms.on_confirm)
    except BaseException:
        connection.raw.abort()
        raise
    return confirms


def _require_unblocked(connection: Connection) -> None:
    if connection.blocked:
        raise Blocked(
            f"RabbitMQ has blocked publishing: {connection.blocked}. Events wait until it has "
            "memory and disk again."
        )
