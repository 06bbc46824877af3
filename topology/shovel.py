"""Moves a queue's messages to an exchange: publish, commit, and only then acknowledge."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from fanline.amqp.connection import Broker, Channel
from fanline.amqp.verbatim import Verbatim, verbatim_properties
from fanline.errors import FanlineError
from fanline.lifecycle import wait_any

# AMQP cannot bound a prefetch in bytes, and an event's body can have 1 MB.
_PREFETCH = 64
_COMMIT_BYTES = 4 * 1024 * 1024
# Long enough for what was routed just before an unbind to arrive.
_QUIET_SECONDS = 0.15
# RabbitMQ routes by the first two, and writes the others anew.
_NEVER_CARRIED = (b"CC", b"BCC", b"x-delivery-count", b"x-acquired-count")


class _Arrival(NamedTuple):
    tag: int
    key: str
    properties: Verbatim
    body: bytes


class Shovel:
    """The one confirming publisher sets a message's properties; this must keep them."""

    def __init__(
        self, incoming: Channel, outgoing: Channel, queue: str, exchange: str, lanes: Sequence[str]
    ) -> None:
        self.queue = queue
        self.moved = 0
        self._in, self._out = incoming, outgoing
        self._exchange = exchange
        self._lanes = lanes
        # On 3.13, an x-death that names the lane makes the way back there a cycle.
        self._dropped = (*_NEVER_CARRIED, b"x-death") if lanes else _NEVER_CARRIED
        self._arrivals: deque[_Arrival] = deque()
        self._arrived = asyncio.Event()
        self._returned = False

    @classmethod
    @asynccontextmanager
    async def open(
        cls, broker: Broker, queue: str, exchange: str, lanes: Sequence[str] = ()
    ) -> AsyncIterator["Shovel"]:
        """With `lanes` the messages are retries, whose key must name one; the first by default."""
        incoming, outgoing = await broker.channel(), await broker.channel()
        shovel = cls(incoming, outgoing, queue, exchange, lanes)
        with verbatim_properties():
            outgoing.raw.add_on_return_callback(shovel._on_return)
            await outgoing.call(outgoing.raw.tx_select)
            await shovel._round_trip()
            await incoming.call(incoming.raw.basic_consume, queue, shovel._on_message)
            try:
                yield shovel
            finally:
                for channel in (incoming, outgoing):
                    if channel.raw.is_open:
                        channel.raw.close()

    @property
    def in_hand(self) -> int:
        return len(self._arrivals)

    async def run_until_quiet(self, after_each_batch: Callable[[], None]) -> None:
        while True:
            await wait_any(self._arrived, timeout=_QUIET_SECONDS)
            if not self._arrivals:
                return
            await self._move_arrivals()
            after_each_batch()

    async def delete_queue(self) -> int:
        """Returns how many messages went with it.

        The shovel stays subscribed, so what slips in at the last moment is still moved.
        """
        reply = await self._in.call(self._in.raw.queue_delete, self.queue)
        await self._round_trip()
        await self._move_arrivals()
        return int(reply.message_count)

    async def _move_arrivals(self) -> None:
        while self._arrivals:
            room = _COMMIT_BYTES
            while self._arrivals and room > 0 and self._out.raw.is_open:
                last, key, properties, body = self._arrivals.popleft()
                if self._lanes and key not in self._lanes:
                    key = self._lanes[0]
                carried = properties.for_republishing(self._dropped)
                self._out.raw.basic_publish(self._exchange, key, body, carried, mandatory=True)
                room -= len(body)
                self.moved += 1
            await self._out.call(self._out.raw.tx_commit)
            if self._returned:
                raise FanlineError(
                    f"The queue behind {self._exchange} went missing while messages were moved "
                    "there. Run `fanline topology declare --migrate` again."
                )
            if not self._in.raw.is_open:
                raise await self._in.ended
            self._in.raw.basic_ack(last, multiple=True)
        self._arrived.clear()

    async def _round_trip(self) -> None:
        await self._in.call(self._in.raw.basic_qos, prefetch_count=_PREFETCH)

    def _on_message(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        self._arrivals.append(_Arrival(method.delivery_tag, method.routing_key, properties, body))
        self._arrived.set()

    def _on_return(self, *_: object) -> None:
        self._returned = True
