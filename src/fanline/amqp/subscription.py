"""The one way that fanline consumes a queue: a channel with one consumer, and its acks."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from fanline.amqp.connection import Broker
from fanline.amqp.pika_internals import OnDelivery
from fanline.amqp.transport import Channel
from fanline.errors import FanlineError, ServerAway
from fanline.lifecycle import wait_any

_CHECK_SECONDS = 5


class Received(NamedTuple):
    tag: int
    key: str
    properties: Any
    body: bytes
    exchange: str = ""


OnMessage = Callable[[Received], None]


class Subscription:
    """Delivery tags die with the channel, so acknowledging on a lost one does nothing."""

    def __init__(
        self,
        channel: Channel,
        queue: str,
        *,
        prefetch: int,
        on_lost: Callable[[FanlineError], None] = lambda error: None,
        is_foreign: bool = False,
        priority: int = 0,
    ) -> None:
        self.channel = channel
        self.queue = queue
        self.prefetch = prefetch
        self.failure: FanlineError | None = None
        self.received: deque[Received] = deque()
        self.arrived = asyncio.Event()
        """Set by each message, unless `on_delivery` takes them, and by a failure."""
        self._on_lost = on_lost
        self._arguments = {"x-priority": priority} if priority else None
        self._consumer_tag = ""
        self._is_trusted = asyncio.Event()
        """Set by the first delivery. Until then the node is on trial."""
        if is_foreign:  # It may go with its consumer, or serve only one at a time.
            self._is_trusted.set()
        self._granted = prefetch
        """The prefetch that the broker has now."""
        self._lock = asyncio.Lock()
        """Deliveries come before the reply to `consume` is read, and may call for a `stop`."""

    @property
    def is_open(self) -> bool:
        """Otherwise the broker has taken back all that it delivered."""
        return self.failure is None and self.channel.raw.is_open

    async def start(
        self, *, on_delivery: OnDelivery | None = None, on_message: OnMessage | None = None
    ) -> None:
        """Messages go to one of the callbacks, or else to `received`.

        `on_delivery` is the fast path: it gets no routing key and no property but the headers.
        """
        channel, receive = self.channel, on_message or self.received.append

        def on_general_path(_: object, method: Any, properties: Any, body: bytes) -> None:
            self._is_trusted.set()
            if on_delivery:
                on_delivery(method.delivery_tag, method.redelivered, properties.headers, body)
            else:
                receive(
                    Received(
                        method.delivery_tag, method.routing_key, properties, body, method.exchange
                    )
                )
                self.arrived.set()

        def on_first(then: OnDelivery, *delivery: Any) -> None:
            self._is_trusted.set()
            channel.deliver_fast(then)
            then(*delivery)

        cancelled = ServerAway(f"RabbitMQ cancelled the consumer of {self.queue}.")
        channel.raw.add_on_cancel_callback(lambda _: self.fail(cancelled))
        channel.ended.add_done_callback(lambda ended: self.fail(ended.result()))
        if on_delivery:
            channel.deliver_fast(partial(on_first, on_delivery))
        self._on_message = on_general_path
        await self.consume(self.prefetch)
        trial = asyncio.create_task(self._try_the_node())
        channel.ended.add_done_callback(lambda _: trial.cancel())

    async def consume(self, prefetch: int) -> None:
        """After `start` and `stop`, it goes on with this prefetch."""
        self.prefetch = prefetch
        async with self._lock:
            await self._consume()

    async def end_trial(self) -> None:
        """From now on it has its whole prefetch."""
        self._is_trusted.set()
        async with self._lock:
            if self.is_open and self._consumer_tag and self._granted != self.prefetch:
                await self.channel.call(self.channel.raw.basic_cancel, self._consumer_tag)
                await self._consume()

    async def stop(self) -> None:
        """Its reply proves that the broker has processed the acknowledgements before it."""
        if self.failure:
            raise self.failure
        async with self._lock:
            if tag := self._consumer_tag:
                self._consumer_tag = ""
                await self.channel.call(self.channel.raw.basic_cancel, tag)
            else:
                await self.channel.set_prefetch(self.prefetch)

    async def wait(self, seconds: float) -> bool:
        """Whether `received` has a message within that time."""
        if not (self.received or self.failure):
            self.arrived.clear()
            await wait_any(self.arrived, timeout=seconds)
        if self.failure:
            raise self.failure
        return bool(self.received)

    def ack(self, tag: int, *, multiple: bool = False) -> None:
        if self.is_open:
            self.channel.raw.basic_ack(tag, multiple)

    def requeue(self, tag: int) -> None:
        if self.is_open:
            self.channel.raw.basic_nack(tag, requeue=True)

    async def inspect(self) -> tuple[int, int]:
        """The queue's ready messages and consumers, in order with this channel's deliveries."""
        async with self._lock:
            return await self.channel.inspect(self.queue)

    def fail(self, error: FanlineError) -> None:
        """From now on nothing is acknowledged. The first error is the one that is kept."""
        if self.failure is None:
            self.failure = error
            self.arrived.set()
            self._on_lost(error)

    async def _consume(self) -> None:
        channel = self.channel
        # A node that cannot deliver takes a whole prefetch before anything shows as waiting.
        is_on_trial = channel.connection.node.absent_exchange and not self._is_trusted.is_set()
        self._granted = 1 if is_on_trial else self.prefetch
        await channel.set_prefetch(self._granted)
        reply = await channel.call(
            channel.raw.basic_consume, self.queue, self._on_message, arguments=self._arguments
        )
        self._consumer_tag = reply.consumer_tag

    async def _try_the_node(self) -> None:
        try:
            await self._until_first_delivery()
            await self.end_trial()
        except FanlineError as error:
            self.fail(error)

    async def _until_first_delivery(self) -> None:
        """Leaves a node that delivers none of what waits.

        A node that was cut off while the queue was declared counts as a member, but has no copy.
        It accepts consumers, and RabbitMQ sends their messages through that missing copy.
        """
        connection, checks_with_messages = self.channel.connection, 0
        while True:
            await wait_any(self._is_trusted, timeout=_CHECK_SECONDS)
            if self._is_trusted.is_set():
                return
            may_ask = self._consumer_tag and self.is_open and not connection.blocked
            has_messages = may_ask and (await self.inspect())[0]
            checks_with_messages = checks_with_messages + 1 if has_messages else 0
            if checks_with_messages == 2 and not self._is_trusted.is_set():
                raise connection.abandon(
                    f"it delivers nothing from {self.queue}, and may need a restart"
                )


@asynccontextmanager
async def subscribed(
    broker: Broker,
    queue: str,
    *,
    prefetch: int,
    on_message: OnMessage | None = None,
    priority: int = 0,
) -> AsyncIterator[Subscription]:
    """What the block has not acknowledged returns to the queue."""
    subscription = Subscription(await broker.channel(), queue, prefetch=prefetch, priority=priority)
    try:
        await subscription.start(on_message=on_message)
        yield subscription
        await subscription.stop()
    finally:
        subscription.channel.close()
