"""Declares and inspects exchanges, queues and bindings, through aio-pika.

Messages never pass here: one with odd properties would end an aio-pika connection.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, Self, cast

from pika import PlainCredentials

from fanline.amqp import transport
from fanline.amqp.entities import Binding, Entity, Exchange, Mismatch, Queue
from fanline.amqp.transport import Denied, Node, Refused, away, first_node, first_of, refusal
from fanline.errors import ServerAway
from fanline.settings import Settings

_DEAD_LETTER_EXCHANGE = "x-dead-letter-exchange"


class Broker:
    """One node. It does not reconnect, but the next call survives a refusal."""

    def __init__(self, node: Node) -> None:
        import aio_pika  # Here, since many commands import this module and never connect.

        _allow_any_name()
        login, tls = cast(PlainCredentials, node.credentials), node.ssl_options
        url = aio_pika.connection.make_url(
            host=node.host,
            port=node.port,
            login=str(login.username),
            password=str(login.password),
            virtualhost=node.virtual_host,
            ssl=bool(tls),
            heartbeat=node.heartbeat,
            name="fanline",
        )
        self.node, self.address = node, f"{node.host}:{node.port}"
        self._client: Any = aio_pika.Connection(url, ssl_context=tls.context if tls else None)
        self._client.kwargs["server_hostname"] = tls and tls.server_hostname
        self._channel: Any = None
        self._turn = asyncio.Lock()
        self._messages: transport.Connection | None = None

    @classmethod
    async def open(cls, node: Node) -> Self:
        try:
            self = cls(node)
        except ValueError as error:
            raise away(node, error) from None
        try:
            await self._await(self._client.connect(), transport.CONNECT_SECONDS)
            if node.absent_exchange:
                await self._require_majority()
        except BaseException:
            await self.close()
            raise
        return self

    @property
    def version(self) -> str:
        return str(self._client.transport.connection.server_properties.get("version"))

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a channel's method, such as "queue_purge", and returns the broker's reply."""

        async def on_channel() -> Any:
            # aio-pika's wrapper of a channel stays in memory for as long as the connection does,
            # and each refusal needs a new channel. So this takes the channel beneath it.
            connection = self._client.transport.connection
            channel = self._channel or await connection.channel(publisher_confirms=False)
            self._channel = None
            reply = await getattr(channel, method)(*arguments, **options)
            self._channel = channel
            return reply

        async with self._turn:  # A refusal would fail any other call on the channel too.
            return await self._await(on_channel(), transport.ANSWER_SECONDS)

    async def inspect(self, queue: str, *, wait_for_leader: bool = False) -> tuple[int, int] | None:
        """Its ready messages and its consumers, or None if there is no such queue."""
        if (reply := await self._find("queue", queue)) is None:
            return None
        if reply.message_count or reply.consumer_count or not wait_for_leader:
            return reply.message_count, reply.consumer_count
        # A queue without a leader reports zeros too. A get waits for one.
        channel, taken = await self.channel(), []
        if channel.raw.is_open:
            channel.raw.basic_get(queue, lambda *_: taken.append(True))
        ready, consumers = await channel.inspect(queue)
        channel.close()  # That gives the message back, if there was one after all.
        return ready + len(taken), consumers

    async def exists(self, entity: Entity) -> bool:
        return await self._find(*entity.key) is not None

    async def declare(self, entity: Entity, *, nowait: bool = False) -> Mismatch | None:
        """If it exists with other arguments, returns the first of them."""
        if not (isinstance(entity, Queue) and entity.detour):
            return await self._declare(entity, nowait)
        with suppress(Denied):
            mismatch = await self._declare(entity, nowait)
            if not mismatch or mismatch.argument != _DEAD_LETTER_EXCHANGE:
                return mismatch
        exchange, queues = entity.detour
        arguments = {**entity.arguments, _DEAD_LETTER_EXCHANGE: exchange}
        if other := await self._declare(Queue(entity.name, arguments), nowait):
            return replace(other, entity=entity)
        await self._declare(Exchange(exchange, kind="direct"), nowait)
        for queue in queues:
            with suppress(Refused):  # It is being replaced, and is bound by the next declare.
                await self.bind(Binding(exchange, queue, key=queue))
        return None

    async def _declare(self, entity: Entity, nowait: bool) -> Mismatch | None:
        options = {"durable": True, "arguments": dict(entity.arguments), "nowait": nowait}
        if isinstance(entity, Exchange):
            options["exchange_type"] = entity.kind
        try:
            await self.call(f"{entity.noun}_declare", entity.name, **options)
        except Refused as refused:
            if "inequivalent arg" not in refused.text:
                raise
            return Mismatch.from_refusal(entity, refused.text)
        return None

    async def delete(self, entity: Entity, *, nowait: bool = False) -> None:
        await self.call(f"{entity.noun}_delete", entity.name, nowait=nowait)

    async def bind(self, *bindings: Binding) -> None:
        await self._change("bind", bindings)

    async def unbind(self, *bindings: Binding) -> None:
        """A binding that is not there is no error."""
        await self._change("unbind", bindings)

    async def channel(self) -> transport.Channel:
        """For messages. The first call opens a pika connection to the same node."""
        async with self._turn:
            self._messages = self._messages or await transport.Connection.open(self.node)
        return await self._messages.channel()

    async def close(self) -> None:
        try:
            if self._messages:
                await self._messages.close()
        finally:
            with suppress(ServerAway):
                await self._await(self._client.close(), transport.CLOSE_SECONDS)

    async def _require_majority(self) -> None:
        try:
            async with asyncio.timeout(transport.CONNECT_SECONDS):
                with suppress(Denied):
                    await self.call("exchange_delete", self.node.absent_exchange)
        except TimeoutError:
            raise away(self.node, transport.NO_MAJORITY) from None

    async def _find(self, noun: str, name: str) -> Any:
        try:
            return await self.call(f"{noun}_declare", name, passive=True)
        except Refused as refused:
            if not refused.text.startswith("NOT_FOUND"):
                raise
            return None

    async def _change(self, verb: str, bindings: tuple[Binding, ...]) -> None:
        for each in bindings:
            route, arguments = (each.destination, each.source, each.key), dict(each.arguments)
            await self.call(f"{each.noun}_{verb}", *route, arguments=arguments)

    async def _await(self, work: Coroutine[Any, Any, Any], seconds: int) -> Any:
        """In a task of its own, since aio-pika cancels what waits on a connection that ends."""
        from aio_pika.exceptions import ChannelClosed, InvalidFrameError

        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            await first_of(task, seconds=seconds)
        finally:
            _cancel_until_done(task)
        if not task.done():
            raise away(self.node, f"no answer in {seconds} s")
        match error := "the connection was closed" if task.cancelled() else task.exception():
            case None:
                return task.result()
            case ChannelClosed():
                raise refusal(str(error.args[-1]))
            case InvalidFrameError() if "Connection.OpenOk" in str(error):
                vhost = self.node.virtual_host  # aio-pika drops the broker's reason.
                error = f"the virtual host {vhost!r} is missing, down or closed to this user"
        raise away(self.node, error)


@asynccontextmanager
async def connected(settings: Settings, *, heartbeat: int = 15) -> AsyncIterator[Broker]:
    broker = await first_node(settings, heartbeat, Broker.open)
    try:
        yield broker
    finally:
        await broker.close()


def _cancel_until_done(task: asyncio.Task[Any]) -> None:
    """Cancelled once, aio-pika's `close` waits for ever for a connection that is silent."""
    if task.cancel():
        task.get_loop().call_later(0.05, _cancel_until_done, task)


def _allow_any_name() -> None:
    """RabbitMQ takes 255 bytes of any text, where aio-pika allows 127 plain characters."""
    from aiormq import spec

    for kind in (spec.Exchange, spec.Queue):
        for method in ("Declare", "Delete", "Bind", "Unbind"):
            getattr(kind, method).validate = lambda _: None
