"""pika's callbacks as awaitables, each with a deadline."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import pika
import pika.channel
import pika.exceptions
import structlog

from fanline import tls
from fanline.amqp.frames import Connection, OnDelivery, Outgoing
from fanline.errors import FanlineError, ServerAway, UsageError
from fanline.settings import Settings
from fanline.text import one_line

log = structlog.get_logger()

NOT_FOUND = 404
PRECONDITION_FAILED = 406
_ACCESS_REFUSED = 403
_ANSWER_SECONDS = 15
_CONNECT_SECONDS = 5
_CLOSE_SECONDS = 3
# The most that RabbitMQ 3.13 accepts. A body above the client's limit would end the connection.
_MAX_BODY_BYTES = 128 * 1024 * 1024

# pika logs a traceback for each failure that it also reports to us.
logging.getLogger("pika").setLevel(logging.CRITICAL + 1)


class Refused(ServerAway):
    """The broker closed a channel. Uncaught, it means: reconnect and declare again."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ refused: {one_line(text)}. Run `fanline topology check`.")
        self.code = code
        self.text = text


async def first_of(*futures: asyncio.Future[Any], seconds: int) -> None:
    """Waits second by second, so that a blocked event loop does not use up the time."""
    for _ in range(seconds):
        done, _ = await asyncio.wait(futures, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        if done:
            return


def _resolve(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)


class Channel:
    def __init__(self, broker: "Broker", raw: pika.channel.Channel) -> None:
        self.raw = raw
        self.ended: asyncio.Future[FanlineError] = asyncio.get_running_loop().create_future()
        """Resolves to the error to raise, once the channel has closed."""
        self._broker = broker
        raw.add_on_close_callback(self._on_close)

    async def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls one of `raw`'s methods that take a callback, and returns the broker's reply."""
        reply = asyncio.get_running_loop().create_future()
        if self.raw.is_open:
            method(*arguments, **options, callback=lambda frame: _resolve(reply, frame.method))
        return await self.wait_for(reply)

    async def consume(self, queue: str, on_delivery: OnDelivery) -> str:
        """Starts the channel's only consumer, and returns its tag."""

        def on_message(_: object, method: Any, properties: Any, body: bytes) -> None:
            on_delivery(method.delivery_tag, method.redelivered, properties.headers, body)

        self._broker.raw.consumers[self.raw.channel_number] = (self.raw, on_delivery)
        return str((await self.call(self.raw.basic_consume, queue, on_message)).consumer_tag)

    def deliver_fast(self, on_delivery: OnDelivery) -> None:
        self._broker.raw.consumers[self.raw.channel_number] = (self.raw, on_delivery)

    def publish(self, messages: Iterable[Outgoing]) -> None:
        """Only buffers them. On a closed channel it does nothing, and `ended` tells why."""
        if self.raw.is_open:
            self._broker.raw.publish(self.raw, messages)

    def close(self) -> None:
        if self.raw.is_open:
            self.raw.close()

    async def wait_for(self, reply: asyncio.Future[Any]) -> Any:
        await first_of(reply, self.ended, seconds=_ANSWER_SECONDS)
        if reply.done():
            return reply.result()
        if self.ended.done():
            raise self.ended.result()
        self._broker.abort()
        raise self._broker.away(f"no answer in {_ANSWER_SECONDS} s")

    def _on_close(self, _channel: object, reason: Exception) -> None:
        error: FanlineError
        if not isinstance(reason, pika.exceptions.ChannelClosedByBroker):
            error = self._broker.away(_cause(reason))
        elif reason.reply_code == _ACCESS_REFUSED:
            error = FanlineError(
                f"RabbitMQ refused: {one_line(reason.reply_text)}. Give the user in "
                "FANLINE_AMQP_URL configure, write and read permission."
            )
        else:
            error = Refused(reason.reply_code, reason.reply_text)
        _resolve(self.ended, error)


class Broker:
    """One connection. It does not reconnect: its owner makes a new one."""

    def __init__(self, parameters: pika.URLParameters) -> None:
        loop = asyncio.get_running_loop()
        self.address = f"{parameters.host}:{parameters.port}"
        self.blocked = ""
        """The broker's reason, while an alarm keeps it from reading this connection."""
        self._opened = loop.create_future()
        self._ended: asyncio.Future[BaseException] = loop.create_future()
        self._spare: Channel | None = None
        self.raw = Connection(
            parameters,
            on_open_callback=lambda _: _resolve(self._opened, None),
            on_open_error_callback=lambda _, reason: _resolve(self._ended, reason),
            on_close_callback=lambda _, reason: _resolve(self._ended, reason),
            custom_ioloop=loop,
        )
        self.raw.add_on_connection_blocked_callback(self._on_alarm)
        self.raw.add_on_connection_unblocked_callback(self._on_alarm)

    @classmethod
    async def connect(cls, settings: Settings, *, heartbeat: int = 15) -> "Broker":
        """Connects to the first node that answers."""
        for url in settings.amqp_urls:
            broker = cls(parameters_for(settings, url, heartbeat))
            try:
                await first_of(broker._opened, broker._ended, seconds=_CONNECT_SECONDS + 1)
            except asyncio.CancelledError:
                broker.abort()
                raise
            if broker.raw.is_open:
                return broker
            cause = _cause(broker._ended.result()) if broker._ended.done() else "no answer"
            broker.abort()
        raise broker.away(cause)

    async def channel(self) -> Channel:
        if not self.raw.is_open:
            raise self.away(_cause(self._ended.result()) if self._ended.done() else "closed")
        opened = asyncio.get_running_loop().create_future()
        channel = Channel(self, self.raw.channel(on_open_callback=lambda _: _resolve(opened, None)))
        await channel.wait_for(opened)
        return channel

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a channel's method, such as "queue_bind". The next call survives a refusal."""
        if self._spare is None or not self._spare.raw.is_open:
            self._spare = await self.channel()
        return await self._spare.call(getattr(self._spare.raw, method), *arguments, **options)

    async def ping(self, exchange: str) -> None:
        await self.call("exchange_declare", exchange, passive=True)

    async def delete(self, entity: Any) -> None:
        await self.call(f"{entity.noun}_delete", entity.name)

    async def purge(self, queue: str) -> int:
        return int((await self.call("queue_purge", queue)).message_count)

    async def inspect(self, queue: str, *, wait_for_leader: bool = False) -> tuple[int, int] | None:
        """Its ready messages and its consumers, or None if there is no such queue."""
        try:
            reply = await self.call("queue_declare", queue, passive=True)
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise
            return None
        if wait_for_leader and not (reply.message_count or reply.consumer_count):
            channel, taken = await self.channel(), []
            if channel.raw.is_open:
                channel.raw.basic_get(queue, lambda *_: taken.append(True))
            reply = await channel.call(channel.raw.queue_declare, queue, passive=True)
            channel.close()
            return reply.message_count + len(taken), reply.consumer_count
        return reply.message_count, reply.consumer_count

    async def close(self) -> None:
        try:
            if self.raw.is_open and not self.blocked:
                self.raw.close()
                await first_of(self._ended, seconds=_CLOSE_SECONDS)
        finally:
            self.abort()

    def abort(self) -> None:
        if not self.raw.is_closed:
            # pika has no public way to drop a connection whose peer is silent.
            with suppress(pika.exceptions.AMQPError, AssertionError):
                self.raw._terminate_stream(pika.exceptions.StreamLostError("dropped"))

    def away(self, cause: str) -> ServerAway:
        return ServerAway(
            f"Cannot reach RabbitMQ at {self.address}: {cause.rstrip('.')}. "
            + tls.remedy(cause, "FANLINE_AMQP_URL")
        )

    def _on_alarm(self, _connection: object, frame: Any) -> None:
        self.blocked = str(getattr(frame.method, "reason", ""))
        if self.blocked:
            log.warning("RabbitMQ has blocked publishing", reason=self.blocked)
        else:
            log.info("RabbitMQ takes messages again")


@asynccontextmanager
async def connected(settings: Settings, *, heartbeat: int = 15) -> AsyncIterator[Broker]:
    broker = await Broker.connect(settings, heartbeat=heartbeat)
    try:
        yield broker
    finally:
        await broker.close()


def parameters_for(settings: Settings, url: str, heartbeat: int = 15) -> pika.URLParameters:
    try:
        parameters = pika.URLParameters(url)
        if parameters.ssl_options and settings.ca_file:
            parameters.ssl_options.context.load_verify_locations(settings.ca_file)
    except (ValueError, TypeError, AttributeError, SyntaxError, OSError) as error:
        raise UsageError(f"FANLINE_AMQP_URL is not usable: {one_line(error)}. Mend it.") from None
    if parameters.heartbeat is None:
        parameters.heartbeat = heartbeat
    parameters.socket_timeout = parameters.stack_timeout = _CONNECT_SECONDS
    parameters.max_inbound_message_body_size = _MAX_BODY_BYTES
    parameters.client_properties = {"connection_name": "fanline"}
    return parameters


def _cause(reason: BaseException) -> str:
    """The innermost of pika's nested errors."""
    while True:
        inner = [
            *getattr(reason, "exceptions", ()),
            getattr(reason, "exception", None),
            *reason.args,
        ]
        nested = [error for error in inner if isinstance(error, BaseException)]
        if not nested:
            return one_line(str(reason) or type(reason).__name__)
        reason = nested[-1]
