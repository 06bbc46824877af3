"""The pika connection that carries messages: its callbacks as awaitables, each with a deadline."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import pika.channel
from pika import URLParameters
from pika.exceptions import ChannelClosedByBroker

from fanline.amqp.pika_internals import FastConnection, OnDelivery, Outgoing
from fanline.errors import FanlineError, ServerAway, UsageError, connection_remedy
from fanline.logs import log
from fanline.settings import Settings
from fanline.text import one_line

Result = TypeVar("Result")

CONNECT_SECONDS = 5
ANSWER_SECONDS = 15
CLOSE_SECONDS = 3
NO_MAJORITY = "it is cut off from most of its cluster"
_MAJORITY_SECONDS = 5
# The most that RabbitMQ 3.13 accepts. A body above the client's limit would end the connection.
_MAX_BODY_BYTES = 128 * 1024 * 1024

# The clients log a traceback for each failure that they also report to us.
for client in ("pika", "aio_pika", "aiormq"):
    logging.getLogger(client).setLevel(logging.CRITICAL + 1)


_failed_at: dict[str, float] = {}
"""By its URL, when a node last refused a connection or was silent."""


class Node(URLParameters):
    url = ""
    absent_exchange = ""
    """Set in a cluster. Deleting it changes nothing, but takes a majority of the nodes.

    A node that is cut off from the others answers most requests as ever, and delivers nothing.
    """


class Refused(ServerAway):
    """The broker closed a channel. Uncaught, it means: reconnect and declare again."""

    def __init__(self, text: str) -> None:
        super().__init__(f"RabbitMQ refused: {one_line(text)}. Run `fanline topology check`.")
        self.text = text


class Denied(FanlineError):
    """The user lacks a permission."""


def refusal(text: str) -> FanlineError:
    if not text.startswith("ACCESS_REFUSED"):
        return Refused(text)
    return Denied(
        f"RabbitMQ refused: {one_line(text)}. Give the user in FANLINE_AMQP_URL configure, write "
        "and read permission."
    )


def away(node: URLParameters, reason: BaseException | str) -> ServerAway:
    """Names the innermost of a client's nested errors."""
    if isinstance(reason, BaseException):
        inner = [*getattr(reason, "exceptions", ()), getattr(reason, "exception", 0), *reason.args]
        if nested := [error for error in inner if isinstance(error, BaseException)]:
            return away(node, nested[-1])
    cause = one_line(str(reason) or type(reason).__name__).rstrip(".")
    remedy = connection_remedy(cause, "FANLINE_AMQP_URL")
    return ServerAway(f"Cannot reach RabbitMQ at {node.host}:{node.port}: {cause}. {remedy}")


def parameters_for(settings: Settings, url: str, heartbeat: int = 15) -> Node:
    """The one reading of a node's URL, and the one TLS set-up, for both clients and the API."""
    try:
        node = Node(url)
        if node.ssl_options and settings.ca_file:
            node.ssl_options.context.load_verify_locations(settings.ca_file)
    except (ValueError, TypeError, AttributeError, SyntaxError, OSError) as error:
        raise UsageError(f"FANLINE_AMQP_URL is not usable: {one_line(error)}. Mend it.") from None
    node.url = url
    if node.heartbeat is None:
        node.heartbeat = heartbeat
    node.socket_timeout = node.stack_timeout = CONNECT_SECONDS
    node.max_inbound_message_body_size = _MAX_BODY_BYTES
    node.client_properties = {"connection_name": "fanline"}
    if len(settings.amqp_urls) > 1:
        node.absent_exchange = f"{settings.prefix}posts.absent"
    return node


async def first_node(
    settings: Settings, heartbeat: int, connect: Callable[[Node], Awaitable[Result]]
) -> Result:
    """Connects to the first node that answers. Those that have failed lately come last."""
    for url in sorted(settings.amqp_urls, key=lambda url: _failed_at.get(url, 0)):
        try:
            return await connect(parameters_for(settings, url, heartbeat))
        except ServerAway as error:
            _failed_at[url], failure = time.monotonic(), error
    raise failure


async def first_of(*futures: asyncio.Future[Any], seconds: int) -> None:
    """Waits second by second, so that a blocked event loop does not use up the time."""
    for _ in range(seconds):
        done, _ = await asyncio.wait(futures, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        if done:
            return


class Channel:
    def __init__(self, connection: "Connection", raw: pika.channel.Channel) -> None:
        self.connection = connection
        self.raw = raw
        self.ended: asyncio.Future[FanlineError] = asyncio.Future()
        """Resolves to the error to raise, once the channel has closed."""
        raw.add_on_close_callback(self._on_close)

    async def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls one of `raw`'s methods that take a callback, and returns the broker's reply."""
        reply = asyncio.Future[Any]()
        if self.raw.is_open:
            method(*arguments, **options, callback=lambda frame: _resolve(reply, frame.method))
        return await self.wait_for(reply)

    async def set_prefetch(self, count: int) -> None:
        await self.call(self.raw.basic_qos, prefetch_count=count)

    async def inspect(self, queue: str) -> tuple[int, int]:
        reply = await self.call(self.raw.queue_declare, queue, passive=True)
        return reply.message_count, reply.consumer_count

    def deliver_fast(self, on_delivery: OnDelivery) -> None:
        self.connection.raw.consumers[self.raw.channel_number] = (self.raw, on_delivery)

    def publish(self, messages: Iterable[Outgoing]) -> None:
        """Only buffers them. On a closed channel it does nothing, and `ended` tells why."""
        if self.raw.is_open:
            self.connection.raw.publish(self.raw, messages)

    def close(self) -> None:
        if self.raw.is_open:
            self.raw.close()

    async def wait_for(self, reply: asyncio.Future[Any]) -> Any:
        await first_of(reply, self.ended, seconds=ANSWER_SECONDS)
        if reply.done():
            return reply.result()
        if self.ended.done():
            raise self.ended.result()
        raise self.connection.abandon(f"no answer in {ANSWER_SECONDS} s")

    def _on_close(self, _channel: object, reason: Exception) -> None:
        if isinstance(reason, ChannelClosedByBroker):
            _resolve(self.ended, refusal(reason.reply_text))
        else:
            _resolve(self.ended, away(self.connection.node, self.connection.abandoned or reason))


class Connection:
    """It does not reconnect: its owner makes a new one."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.blocked = ""
        """The broker's reason, while an alarm keeps it from reading this connection."""
        self.abandoned = ""
        """Why this side ended it, if it did."""
        self._opened, self._ended = asyncio.Future[None](), asyncio.Future[BaseException]()
        self._pings: Channel | None = None
        self.raw = FastConnection(
            node,
            on_open_callback=lambda _: _resolve(self._opened, None),
            on_open_error_callback=lambda _, reason: _resolve(self._ended, reason),
            on_close_callback=lambda _, reason: _resolve(self._ended, reason),
            custom_ioloop=asyncio.get_running_loop(),
        )
        self.raw.add_on_connection_blocked_callback(self._on_alarm)
        self.raw.add_on_connection_unblocked_callback(self._on_alarm)

    @classmethod
    async def open(cls, node: Node) -> Self:
        self = cls(node)
        try:
            await first_of(self._opened, self._ended, seconds=CONNECT_SECONDS + 1)
            self._require_open()
            if node.absent_exchange:
                await self._begin_watching_majority()
        except BaseException:
            self.raw.abort()
            raise
        return self

    async def channel(self) -> Channel:
        self._require_open()
        opened = asyncio.Future[None]()
        channel = Channel(self, self.raw.channel(on_open_callback=lambda _: _resolve(opened, None)))
        await channel.wait_for(opened)
        return channel

    async def ping(self, exchange: str) -> None:
        """Raises if the broker is silent or the exchange is gone."""
        self._pings = self._pings or await self.channel()
        await self._pings.call(self._pings.raw.exchange_declare, exchange, passive=True)

    async def close(self) -> None:
        try:
            if self.raw.is_open and not self.blocked:
                self.raw.close()
                await first_of(self._ended, seconds=CLOSE_SECONDS)
        finally:
            self.raw.abort()

    def abandon(self, reason: str) -> ServerAway:
        """Ends it at once. The owner's next connection tries the other nodes first."""
        self.abandoned, _failed_at[self.node.url] = reason, time.monotonic()
        self.raw.abort()
        return away(self.node, reason)

    async def _begin_watching_majority(self) -> None:
        """A node that lacks one is left. The watch ends if the user may not make the probe."""
        channel, name = await self.channel(), self.node.absent_exchange

        async def is_answered(seconds: int) -> bool:
            reply = asyncio.Future[None]()
            channel.raw.exchange_delete(name, callback=lambda _: _resolve(reply, None))
            await first_of(reply, channel.ended, seconds=seconds)
            return reply.done() or channel.ended.done()

        async def watch() -> None:
            while channel.raw.is_open:
                if not (self.blocked or await is_answered(ANSWER_SECONDS) or self.blocked):
                    self.abandon(NO_MAJORITY)
                await first_of(channel.ended, seconds=_MAJORITY_SECONDS)

        if not await is_answered(CONNECT_SECONDS):
            raise away(self.node, NO_MAJORITY)
        self._watching = asyncio.create_task(watch())

    def _require_open(self) -> None:
        if not self.raw.is_open:
            raise away(self.node, self._ended.result() if self._ended.done() else "no answer")

    def _on_alarm(self, _connection: object, frame: Any) -> None:
        self.blocked = str(getattr(frame.method, "reason", ""))
        if self.blocked:
            log.warning("RabbitMQ has blocked publishing", reason=self.blocked)
        else:
            log.info("RabbitMQ takes messages again")


@asynccontextmanager
async def open_connection(settings: Settings, *, heartbeat: int = 15) -> AsyncIterator[Connection]:
    connection = await first_node(settings, heartbeat, Connection.open)
    try:
        yield connection
    finally:
        await connection.close()


def _resolve(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)
