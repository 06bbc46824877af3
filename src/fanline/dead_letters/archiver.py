"""Moves the dead-letter queue into PostgreSQL: insert, commit, and only then acknowledge."""

import asyncio
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import msgspec
import structlog

from fanline.amqp.connection import Broker, Channel, connected
from fanline.amqp.management import Management
from fanline.dead_letters.actions import Progress, turn
from fanline.dead_letters.arrivals import Arrival, arrival_of
from fanline.dead_letters.storing import mark_done, store
from fanline.errors import FanlineError, ServerAway
from fanline.lifecycle import keep_running, wait_any
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology import identity
from fanline.topology.declare import declare
from fanline.topology.layout import Layout

log = structlog.get_logger()

_PREFETCH = 1000
_BATCH_BYTES = 4 * 1024 * 1024
_STATEMENT_SECONDS = 120
_SWEEP_SECONDS = 1
_QUIET_SECONDS = 0.1
_IN_TRANSIT_SECONDS = 0.5
_OTHER_ARCHIVER_SECONDS = 3
# Storing draws an id for each message, also for one that turns out to be a copy.
_LAST_ID_DRAWN = "SELECT last_value, is_called FROM fanline.dead_letters_id_seq"
_decode_arrival = msgspec.json.Decoder(Arrival).decode


class _Spool:
    """Messages that wait to be stored. Prefetch counts no bytes, so large ones wait on disk."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=_BATCH_BYTES)  # noqa: SIM115
        self._entries: deque[tuple[int, int, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def put(self, tag: int, arrival: Arrival, body: bytes) -> None:
        if len(body) > _BATCH_BYTES:  # Otherwise it would be copied in memory first.
            self._file.rollover()
        row_bytes = self._file.write(msgspec.json.encode(arrival))
        self._entries.append((tag, row_bytes, self._file.write(body)))

    def seal(self) -> None:
        self._file.seek(0)

    def take(self) -> tuple[int, list[tuple[Arrival, bytes]]]:
        """About `_BATCH_BYTES` of a sealed spool, and the tag of the last message among them."""
        batch, tag, size = [], 0, 0
        while self._entries and not (size and size + sum(self._entries[0][1:]) > _BATCH_BYTES):
            tag, row_bytes, body_bytes = self._entries.popleft()
            arrival = _decode_arrival(self._file.read(row_bytes))
            batch.append((arrival, self._file.read(body_bytes)))
            size += row_bytes + body_bytes + arrival.referenced_bytes
        return tag, batch

    def close(self) -> None:
        self._file.close()


class _Subscription:
    def __init__(self, settings: Settings, db: database.Connection, channel: Channel) -> None:
        self.arrived = asyncio.Event()
        self._settings = settings
        self._layout = Layout(settings.prefix)
        self._db = db
        self._channel = channel
        self._filling, self._storing = _Spool(), _Spool()
        self._failure: FanlineError | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: Settings, db: database.Connection, broker: Broker
    ) -> AsyncIterator[Self]:
        await identity.claim(db, broker, Layout(settings.prefix))
        channel = await broker.channel()
        self = cls(settings, db, channel)
        queue = self._layout.dead
        cancelled = ServerAway(f"RabbitMQ cancelled the consumer of {queue}.")
        channel.raw.add_on_cancel_callback(lambda _: self._fail(cancelled))
        channel.ended.add_done_callback(lambda ended: self._fail(ended.result()))
        try:
            await channel.call(channel.raw.basic_qos, prefetch_count=_PREFETCH)
            reply = await channel.call(channel.raw.basic_consume, queue, self._on_message)
            yield self
            # The reply proves that the broker has processed the acknowledgements before it.
            await channel.call(channel.raw.basic_cancel, reply.consumer_tag)
        finally:
            self._fail(cancelled)
            self._filling.close()
            self._storing.close()

    async def store_batch(self) -> int:
        """Stores and acknowledges some of what has arrived, and returns how many."""
        if self._failure:
            raise self._failure
        if not self._storing:
            if not self._filling:
                self.arrived.clear()
                return 0
            self._storing.close()
            self._storing, self._filling = self._filling, _Spool()
            self._storing.seal()
        tag, batch = self._storing.take()
        async with database.deadline(self._settings, _STATEMENT_SECONDS):
            await store(self._db, batch)
        if self._channel.raw.is_open:
            self._channel.raw.basic_ack(tag, multiple=True)
        return len(batch)

    def _on_message(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        # After a gap, an acknowledgement of "all up to here" would drop the missing message.
        if self._failure:
            return
        arrival = arrival_of(self._layout, method.routing_key, properties, body)
        try:
            self._filling.put(method.delivery_tag, arrival, body)
        except OSError as error:
            self._fail(ServerAway(f"Cannot write a temporary file: {error}. Make room in TMPDIR."))
        self.arrived.set()

    def _fail(self, error: FanlineError) -> None:
        self._failure = self._failure or error
        self.arrived.set()


async def run_archiver(settings: Settings, stop: asyncio.Event) -> None:
    """Archives until `stop` is set, through any outage. Any number may run."""

    async def session() -> None:
        async with database.connection(settings) as db, connected(settings) as broker:
            # If the queue was deleted, this also has the relay resend what it held.
            api = Management(settings)
            for mismatch in await declare(db, broker, Layout(settings.prefix), api=api):
                log.warning("The topology differs", difference=str(mismatch))
            async with _Subscription.open(settings, db, broker) as subscription:
                log.info("Archiving")
                swept_to, next_sweep = None, 0.0
                while not stop.is_set():
                    if not await subscription.store_batch():
                        await wait_any(subscription.arrived, stop, timeout=_SWEEP_SECONDS)
                    if time.monotonic() > next_sweep:
                        async with database.deadline(settings, _STATEMENT_SECONDS):
                            swept_to = await mark_done(db, swept_to)
                        next_sweep = time.monotonic() + _SWEEP_SECONDS

    await keep_running(session, stop)


async def archive_quietly(settings: Settings) -> None:
    """Until it is cancelled, for a caller that must see deaths whether or not an archiver runs."""
    while True:
        with suppress(ServerAway):
            async with (
                database.connection(settings) as db,
                connected(settings) as broker,
                _Subscription.open(settings, db, broker) as subscription,
            ):
                while True:
                    await subscription.arrived.wait()
                    await subscription.store_batch()
        await asyncio.sleep(1)


async def catch_up(
    settings: Settings, db: database.Connection, progress: Progress | None = None
) -> int:
    """Archives what is in the queue now, and returns how many messages that was."""
    await mark_done(db)
    queue, stored = Layout(settings.prefix).dead, 0
    async with connected(settings) as broker:
        await identity.check(db, broker, Layout(settings.prefix))
        depth, archivers = await broker.inspect(queue) or (0, 0)
        if depth:
            async with _Subscription.open(settings, db, broker) as subscription:
                # Fewer may come: another archiver takes some, and pika rejects the undecodable.
                while stored < depth and await _more_comes(subscription, broker, queue):
                    stored += await subscription.store_batch()
                    if progress:
                        progress(stored)
    if archivers:
        await _until_others_rest(db)
    return stored


async def drain(
    settings: Settings, db: database.Connection, progress: Progress | None = None
) -> int:
    """Archives until the queue is empty."""
    total = 0

    def report(stored: int) -> None:
        if progress:
            progress(total + stored)

    while stored := await catch_up(settings, db, report):
        total += stored
    return total


async def _more_comes(subscription: _Subscription, broker: Broker, queue: str) -> bool:
    while not subscription.arrived.is_set():
        depth, _ = await broker.inspect(queue) or (0, 0)
        await wait_any(subscription.arrived, timeout=_IN_TRANSIT_SECONDS)
        if not depth:
            break
    return subscription.arrived.is_set()


async def _until_others_rest(db: database.Connection) -> None:
    """A queue's depth leaves out what another archiver has received and not yet committed."""
    seen, deadline = None, time.monotonic() + _OTHER_ARCHIVER_SECONDS
    while time.monotonic() < deadline:
        async with turn(db):
            latest = await (await db.execute(_LAST_ID_DRAWN)).fetchone()
        if latest == seen:
            return
        seen = latest
        await asyncio.sleep(_QUIET_SECONDS)
