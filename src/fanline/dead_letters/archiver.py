"""Moves a dead-letter queue into PostgreSQL: insert, commit, and only then acknowledge."""

import asyncio
import hashlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
import psycopg

from fanline import packs
from fanline.amqp.connection import Broker, connected
from fanline.amqp.management import Management
from fanline.amqp.pika_internals import verbatim_properties
from fanline.amqp.subscription import Received, Subscription
from fanline.amqp.throttle import Throttle
from fanline.dead_letters.arrivals import Arrival, arrival_of
from fanline.dead_letters.foreign import foreign_arrival, keep
from fanline.dead_letters.queues import UnknownQueue, require_foreign
from fanline.dead_letters.resolving import mark_done
from fanline.errors import FanlineError, ServerAway
from fanline.lifecycle import keep_running, repeat, task_group, wait_any
from fanline.logs import log
from fanline.postgres.database import Connection, connection, deadline
from fanline.settings import Settings
from fanline.store import dead_letters as store
from fanline.store.dead_letter_actions import Progress
from fanline.text import one_line
from fanline.topology import identity
from fanline.topology.declare import declare
from fanline.topology.layout import Layout
from fanline.worker.spool import MEMORY_BYTES, OnDisk, Spool

_PREFETCH = 1000
# Less than the prefetch, so that more arrive while a batch is stored.
_BATCH_ROWS = 500
_BATCH_BYTES = 4 * 1024 * 1024
_STATEMENT_SECONDS = 120
_SWEEP_SECONDS = 1
_WAIT_SECONDS = 1
_QUIET_SECONDS = 0.1
_OTHER_ARCHIVER_SECONDS = 3
# Storing draws an id for each message, also for one that turns out to be a copy.
_LAST_ID_DRAWN = "SELECT last_value, is_called FROM fanline.dead_letters_id_seq"


class _Intake:
    """The messages that have been delivered, and are not yet stored."""

    def __init__(self, settings: Settings, db: Connection, queue: Subscription) -> None:
        self.queue = queue
        self._settings = settings
        self._layout = Layout(settings.prefix)
        self._db = db
        self._spool = Spool()
        self._throttle = Throttle(queue, MEMORY_BYTES)
        # Each message's tag, its size in bytes, its row as JSON, and its body.
        self._waiting: deque[tuple[int, int, bytes | OnDisk, bytes | OnDisk]] = deque()

    def receive(self, message: Received) -> None:
        if self._throttle.refuses(message.tag, len(message.body), has_room=not self._spool.is_full):
            return
        for each in self._letters_in(message):
            arrival = self._read(each)
            row, put = msgspec.json.encode(arrival), self._spool.put
            size = len(row) + len(each.body) + arrival.referenced_bytes
            self._waiting.append((each.tag, size, put(row), put(each.body)))

    async def store_batch(self, *stop: asyncio.Event) -> int:
        """Waits a moment for messages, stores and acknowledges some, and returns how many."""
        if not (self._waiting or self.queue.failure):
            self.queue.arrived.clear()
            await wait_any(self.queue.arrived, *stop, timeout=_WAIT_SECONDS)
        if self.queue.failure:
            raise self.queue.failure
        batch: list[tuple[object, bytes]] = []
        room, tag = _BATCH_BYTES, 0
        while self._waiting:
            # Only a pack's last member has a tag.
            if tag and (len(batch) >= _BATCH_ROWS or self._waiting[0][1] > room):
                break
            tag, size, row, body = self._waiting.popleft()
            batch.append((msgspec.Raw(self._spool.take(row)), self._spool.take(body)))
            room -= size
        if batch:
            async with deadline(self._settings, _STATEMENT_SECONDS):
                await self._store(batch)
            self.queue.ack(tag, multiple=True)
        return len(batch)

    async def store_until_empty(self, progress: Progress, enough: float = math.inf) -> int:
        stored = 0
        while stored < enough:
            ready, _ = await self.queue.inspect()
            if not (more := await self.store_batch()) and not ready:
                break  # Another archiver took the rest, or pika could not decode it.
            stored += more
            progress(stored)
        return stored

    def _letters_in(self, message: Received) -> list[Received]:
        """The broker itself may dead-letter a pack, as under a policy."""
        return packs.unpacked(message)

    def _read(self, message: Received) -> Arrival:
        return arrival_of(self._layout, message.key, message.properties, message.body)

    async def _store(self, batch: list[tuple[object, bytes]]) -> None:
        await archive(self._db, batch)


class _ForeignIntake(_Intake):
    def _letters_in(self, message: Received) -> list[Received]:
        return [message]

    def _read(self, message: Received) -> Arrival:
        return foreign_arrival(self.queue.queue, message)

    async def _store(self, batch: list[tuple[object, bytes]]) -> None:
        await keep(self._db, batch)


@asynccontextmanager
async def _intake(settings: Settings, db: Connection, broker: Broker) -> AsyncIterator[_Intake]:
    layout = Layout(settings.prefix)
    await identity.claim(db, broker, layout)
    queue = Subscription(await broker.channel(), layout.dead, prefetch=_PREFETCH)
    intake = _Intake(settings, db, queue)
    await queue.start(on_message=intake.receive)
    yield intake
    await queue.stop()


@asynccontextmanager
async def _foreign_intake(
    settings: Settings, db: Connection, broker: Broker, name: str, *, quietly: bool = False
) -> AsyncIterator[_Intake]:
    layout = Layout(settings.prefix)
    await identity.check(db, broker, layout)
    if await require_foreign(broker, layout, name) and not quietly:
        log.warning("Another consumer reads this queue. Is it a dead-letter queue?", queue=name)
    queue = Subscription(await broker.channel(), name, prefetch=_PREFETCH, is_foreign=True)
    intake = _ForeignIntake(settings, db, queue)
    with verbatim_properties():
        await queue.start(on_message=intake.receive)
        yield intake
        await queue.stop()


async def archive(db: Connection, batch: list[tuple[object, bytes]]) -> None:
    """Commits all of them. Of one that PostgreSQL refuses, it stores the bytes and the reason."""
    bare = []

    def strip(message: tuple[object, bytes], error: psycopg.Error) -> None:
        why = f"PostgreSQL refused what it carries: {one_line(error.diag.message_primary)}."
        digest = hashlib.sha256(body := message[1]).hexdigest()
        bare.append((Arrival(error=why, flaw=why, fingerprint=digest), body))

    await store.in_parts(partial(store.add, db), batch, strip)
    if bare:
        await store.add(db, bare)


async def run_archiver(settings: Settings, stop: asyncio.Event) -> None:
    """Archives until `stop` is set, through any outage. Any number may run."""

    async def session() -> None:
        async with connection(settings) as db, connected(settings) as broker:
            # If the queue was deleted, this also has the relay resend what it held.
            api = Management(settings)
            for mismatch in await declare(db, broker, Layout(settings.prefix), api=api):
                log.warning("The topology differs", difference=str(mismatch))
            async with _intake(settings, db, broker) as intake:
                log.info("Archiving")
                swept_to, next_sweep = None, 0.0
                while not stop.is_set():
                    await intake.store_batch(stop)
                    if time.monotonic() > next_sweep:
                        async with deadline(settings, _STATEMENT_SECONDS):
                            swept_to = await mark_done(db, swept_to)
                        next_sweep = time.monotonic() + _SWEEP_SECONDS

    await keep_running(session, stop)


async def archive_quietly(settings: Settings) -> None:
    """Until it is cancelled, for a caller that must see deaths whether or not an archiver runs."""

    async def session() -> None:
        with suppress(ServerAway):
            async with (
                connection(settings) as db,
                connected(settings) as broker,
                _intake(settings, db, broker) as intake,
            ):
                while True:
                    await intake.store_batch()

    await repeat(session, 1)


async def archive_queue(
    settings: Settings, db: Connection, queue: str, progress: Progress = lambda n: None
) -> int:
    """Empties another program's dead-letter queue. Returns how many messages it took."""
    async with (
        connected(settings) as broker,
        _foreign_intake(settings, db, broker, queue) as intake,
    ):
        return await intake.store_until_empty(progress)


async def run_queue_archiver(settings: Settings, stop: asyncio.Event, queue: str) -> None:
    """`run_archiver` for another program's queue, which must exist at the start."""
    was_there = False

    async def session() -> None:
        nonlocal was_there
        try:
            async with (
                connection(settings) as db,
                connected(settings) as broker,
                _foreign_intake(settings, db, broker, queue) as intake,
            ):
                was_there = True
                log.info("Archiving", queue=queue)
                while not stop.is_set():
                    await intake.store_batch(stop)
        except UnknownQueue as error:
            raise (ServerAway(str(error)) if was_there else error) from None

    await keep_running(session, stop)


@asynccontextmanager
async def archiving(settings: Settings, queues: Sequence[str]) -> AsyncIterator[None]:
    """`archive_quietly` for foreign queues. It ends between batches, so that none comes twice."""
    stop = asyncio.Event()

    async def session(queue: str) -> None:
        with suppress(FanlineError):
            async with (
                connection(settings) as db,
                connected(settings) as broker,
                _foreign_intake(settings, db, broker, queue, quietly=True) as intake,
            ):
                while not stop.is_set():
                    await intake.store_batch(stop)

    async with task_group() as group:
        for queue in queues:
            group.create_task(repeat(partial(session, queue), 1, stop))
        try:
            yield
        finally:
            stop.set()


async def catch_up(
    settings: Settings, db: Connection, progress: Progress = lambda n: None, drain: bool = False
) -> int:
    """Archives what is in the queue now, or with `drain` until it is empty. Returns how many."""
    await mark_done(db)
    layout, stored = Layout(settings.prefix), 0
    async with connected(settings) as broker:
        await identity.check(db, broker, layout)
        depth, other_archivers = await broker.inspect(layout.dead) or (0, 0)
        if depth:
            async with _intake(settings, db, broker) as intake:
                stored = await intake.store_until_empty(progress, math.inf if drain else depth)
    if other_archivers:
        await _wait_for_other_archivers(db)
    return stored


async def _wait_for_other_archivers(db: Connection) -> None:
    """A queue's depth leaves out what another archiver has received and not yet committed."""
    seen, give_up_at = None, time.monotonic() + _OTHER_ARCHIVER_SECONDS
    while time.monotonic() < give_up_at:
        async with store.locked(db):
            latest = await store.fetch(db, _LAST_ID_DRAWN)
        if latest == seen:
            return
        seen = latest
        await asyncio.sleep(_QUIET_SECONDS)
