"""One spell of consuming, on one connection.

It ends on a stop, a pause, a lost connection, or when every handler's breaker is open. It then
finishes what is running and closes, which returns all else to the queues.
"""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

from fanline.amqp.connection import Broker
from fanline.consumer import MAX_IN_FLIGHT
from fanline.errors import FanlineError, ServerAway
from fanline.event import Envelope, Malformed, decode_envelope
from fanline.lifecycle import in_background, task_group, wait_any
from fanline.retry_state import FIRST_DELIVERY, read_journey
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery
from fanline.worker.dispatcher import Dispatcher
from fanline.worker.holding import Holding
from fanline.worker.lane import Lane
from fanline.worker.settle import Settler

_PING_SECONDS = 5
_MIN_PREFETCH = 16
# The broker's consumer timeout runs from the delivery, and the handler may need most of it.
_LONGEST_WAIT_SECONDS = 30
_NO_ENVELOPE = Envelope("", "")


class Session:
    def __init__(self, context: Context, broker: Broker) -> None:
        self._context = context
        self._broker = broker
        self._ending = asyncio.Event()
        self._failure: FanlineError | None = None
        self._lanes: list[Lane] = []

    async def run(self) -> None:
        """Raises `ServerAway` if it ended because of a server."""
        context = self._context
        context.heartbeat.lanes = self._lanes
        try:
            async with in_background(self._guarded(self._tend())), task_group() as self._work:
                self._dispatcher = Dispatcher(context, Settler(context, self._give_up), self._start)
                self._holding = Holding(context, self._lanes, self._dispatcher.feeders)
                tags = [await self._consume(vip=True), await self._consume(vip=False)]
                self._start(self._holding.run(self._ending))
                await self._until_ending()
                self._end()
            for lane in self._lanes:
                lane.flush()
            if self._failure:
                raise self._failure
            # The reply proves that the broker has processed the acknowledgements before it.
            for lane, tag in zip(self._lanes, tags, strict=True):
                await lane.channel.call(lane.channel.raw.basic_cancel, tag)
        finally:
            context.heartbeat.note_giving_back()

    async def _consume(self, *, vip: bool) -> str:
        """An outage ends the session gently here too: the first lane may have handlers running."""
        context = self._context
        # Twice the capacity, so that the next batch arrives while this one runs.
        wanted = sum(2 * handler.capacity for handler in set(context.consumer.handlers.values()))
        prefetch = min(max(wanted, _MIN_PREFETCH), MAX_IN_FLIGHT)
        queue = context.layout.lane(context.consumer.name, vip=vip)
        try:
            channel = await self._broker.channel()
            self._lanes.append(lane := Lane(channel, queue, vip=vip, prefetch=prefetch))
            channel.ended.add_done_callback(lambda ended: self._give_up(ended.result()))
            channel.raw.add_on_cancel_callback(lambda _: self._on_cancel(lane))
            await channel.call(channel.raw.basic_qos, prefetch_count=prefetch)
            return await channel.consume(queue, partial(self._on_message, lane))
        except ServerAway as error:
            self._give_up(error)
            return ""

    def _on_message(
        self,
        lane: Lane,
        tag: int,
        redelivered: bool,
        headers: Mapping[Any, Any] | None,
        body: bytes,
    ) -> None:
        try:
            envelope = decode_envelope(body)
        except Malformed:
            envelope = _NO_ENVELOPE
        journey = read_journey(headers) if headers else FIRST_DELIVERY
        event_id, now = envelope.event_id, time.monotonic()
        suspect = redelivered or journey.suspect
        size = len(body) + (envelope.data_ref.bytes if envelope.data_ref else 0)
        lane.unacked[tag] = event_id
        if not redelivered:
            lane.received += 1
            lane.arrivals.append((event_id, now, journey.due))
        self._dispatcher.put(
            Delivery(lane, tag, body, headers, journey, suspect, envelope, event_id, size, now)
        )
        if len(lane.unacked) >= lane.prefetch:  # No more will come, so no batch can grow.
            self._dispatcher.hurry()
            self._holding.lane_is_full.set()

    def _on_cancel(self, lane: Lane) -> None:
        lane.cancelled = True
        self._give_up(ServerAway(f"RabbitMQ cancelled the consumer of {lane.queue}."))

    async def _until_ending(self) -> None:
        heartbeat, stop = self._context.heartbeat, self._context.stop
        while heartbeat.may_consume and not (stop.is_set() or self._ending.is_set()):
            if heartbeat.breakers.seconds_of_rest:
                return
            heartbeat.changed.clear()
            await wait_any(heartbeat.changed, stop, self._ending)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            if not self._ending.is_set():
                self._give_back_stale()
            # It notices a silent connection long before AMQP's heartbeats do.
            await self._broker.call("exchange_declare", self._context.layout.events, passive=True)

    def _give_back_stale(self) -> None:
        limit = time.monotonic() - _LONGEST_WAIT_SECONDS
        for feeder in self._dispatcher.feeders:
            while stale := feeder.waiting.remove(lambda delivery: delivery.arrived < limit):
                for delivery in stale:
                    delivery.lane.give_back(delivery.tag)

    def _start(self, work: Awaitable[None]) -> None:
        self._work.create_task(self._guarded(work))

    async def _guarded(self, work: Awaitable[None]) -> None:
        """An outage ends the session gently: it must not cancel the handlers that are running."""
        try:
            await work
        except ServerAway as error:
            self._give_up(error)

    def _give_up(self, error: FanlineError) -> None:
        self._failure = self._failure or error
        self._end()

    def _end(self) -> None:
        self._ending.set()
        self._dispatcher.close()
