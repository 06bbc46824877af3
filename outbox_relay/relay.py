"""The relay's process: it publishes, listens for hints, and keeps the topology whole."""

import asyncio
import time
from contextlib import suppress

import structlog

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.amqp.publisher import Publisher
from fanline.errors import ServerAway
from fanline.lifecycle import in_background, keep_running, wait_any
from fanline.outbox_relay.accounting.check import Check
from fanline.outbox_relay.batch import (
    LANE_ROWS,
    Marks,
    Pass,
    Unlogged,
    has_due_rows,
    publish_batch,
    rest_after_sweep,
)
from fanline.outbox_relay.refusals import report_full_queues
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology import unsubscribed
from fanline.topology.declare import declare, is_whole
from fanline.topology.layout import Layout

log = structlog.get_logger()

_BUSY_POLL_SECONDS = 0.02
_TOPOLOGY_CHECK_SECONDS = 5
_IDLE_TOPOLOGY_CHECK_SECONDS = 60
_DECLARE_SECONDS = 600
_LISTENER_CHECK_SECONDS = 5
_CHECK_DEADLINE_SECONDS = 120
_WARY_SECONDS = 60
_LONGEST_BACK_OFF_SECONDS = 30
_FULL_QUEUE_REPORT_SECONDS = 30


class Relay:
    def __init__(self, settings: Settings, stop: asyncio.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._hinted = asyncio.Event()
        self._publisher = Publisher(settings)
        self._met_full_queue = asyncio.Event()
        self._limit = LANE_ROWS
        self._has_logged = False
        self._wary_until = self._back_off = 0.0
        self._reported: set[str] = set()
        self._check_topology_at = self._declare_at = 0.0

    async def run(self) -> None:
        """Returns once `stop` is set and the batch in hand is finished."""
        async with self._publisher:
            await self._publisher.ready()
            log.info("Relaying")
            async with in_background(
                self._hint_at_stop(),
                self._report_full_queues(),
                keep_running(self._listen, self._stop),
                keep_running(self._watch_topology, self._stop),
                keep_running(Check(self._settings).run, self._stop),
            ):
                await keep_running(self._publish, self._stop)

    async def _publish(self) -> None:
        if self._stop.is_set():
            return
        await self._publisher.ready()
        async with database.connection(self._settings) as db:
            marks, checked = Marks(), None
            while not self._stop.is_set():
                if (link := await self._publisher.ready()) is not checked:
                    # The broker may have another owner, or lack a queue, which a fanout conceals.
                    await self._declare(db)
                    checked = link
                self._hinted.clear()
                done = await self._pass(db, marks)
                if done.met_full_queue:
                    self._met_full_queue.set()
                if done.claimed:
                    self._check_topology_at = 0
                    if not done.full:
                        await self._until_hinted(_BUSY_POLL_SECONDS)
                elif done.swept:
                    await self._until_due(db)
                else:  # A row may have committed behind the marks.
                    await self._until_hinted(marks.seconds_to_sweep)

    async def _pass(self, db: database.Connection, marks: Marks) -> Pass:
        """What a failed pass has published is sent again, so the next ones risk little."""
        wary = not self._has_logged or time.monotonic() < self._wary_until
        try:
            done = await publish_batch(
                self._settings, db, self._publisher, marks, self._limit, move_first=wary
            )
        except ServerAway as error:
            self._limit, self._has_logged = 1, False
            self._wary_until = time.monotonic() + _WARY_SECONDS
            if isinstance(error, Unlogged):
                await db.close()  # Another relay may have better luck with the rows.
                await wait_any(self._stop, timeout=self._back_off)
                self._back_off = min(max(2 * self._back_off, 1), _LONGEST_BACK_OFF_SECONDS)
            raise
        if done.claimed:
            self._limit = min(self._limit * 4, LANE_ROWS)
            self._has_logged, self._back_off = True, 0
        return done

    async def _report_full_queues(self) -> None:
        """Beside the passes, since the management API may be slow."""
        while True:
            await self._met_full_queue.wait()
            await report_full_queues(self._settings)
            await asyncio.sleep(_FULL_QUEUE_REPORT_SECONDS)
            self._met_full_queue.clear()

    async def _until_due(self, db: database.Connection) -> None:
        """An idle poll is one statement, and not a pass. It walks the same dead rows as a sweep."""
        rest = 0.0
        while not await self._until_hinted(max(self._settings.relay_poll, rest)):
            began = time.monotonic()
            if await has_due_rows(self._settings, db):
                return
            rest = rest_after_sweep(time.monotonic() - began)

    async def _until_hinted(self, seconds: float) -> bool:
        """Not `wait_any`, whose tasks would add to every event's latency."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._hinted.wait()
        return self._hinted.is_set()

    async def _hint_at_stop(self) -> None:
        await self._stop.wait()
        self._hinted.set()

    async def _listen(self) -> None:
        async with database.connection(self._settings) as db:
            if await database.is_pooled(db):
                # LISTEN would stay on the server's connection, and notify its later clients.
                log.info("Polling only, because PostgreSQL is behind a pooler")
                await self._stop.wait()
                return
            await db.execute(f"LISTEN {database.OUTBOX_CHANNEL}")
            self._hinted.set()  # For whatever was committed while nobody listened.
            while True:
                async for _ in db.notifies(timeout=_LISTENER_CHECK_SECONDS):
                    self._hinted.set()
                # Only a statement shows that a connection has gone silent.
                async with database.deadline(self._settings, _LISTENER_CHECK_SECONDS):
                    await db.execute("SELECT")

    async def _watch_topology(self) -> None:
        async with database.connection(self._settings) as db:
            while True:
                # A pass that was open while a type got its first subscriber counts its events late.
                if await unsubscribed.hand_to_first_subscribers(db):
                    await self._declare(db)
                await unsubscribed.trim(db)
                await run_requested_repairs(db)
                await asyncio.sleep(_TOPOLOGY_CHECK_SECONDS)
                if time.monotonic() >= self._check_topology_at and not await self._is_whole(db):
                    await self._declare(db)

    async def _is_whole(self, db: database.Connection) -> bool:
        self._check_topology_at = time.monotonic() + _IDLE_TOPOLOGY_CHECK_SECONDS
        if time.monotonic() >= self._declare_at:  # The API may be that of another broker.
            return False
        async with database.deadline(self._settings, _CHECK_DEADLINE_SECONDS):
            return await is_whole(db, Layout(self._settings.prefix), Management(self._settings))

    async def _declare(self, db: database.Connection) -> None:
        self._declare_at = time.monotonic() + _DECLARE_SECONDS
        async with (
            database.deadline(self._settings, _CHECK_DEADLINE_SECONDS),
            connected(self._settings) as broker,
        ):
            api = Management(self._settings)
            mismatches = await declare(db, broker, Layout(self._settings.prefix), api=api)
        # Such a queue still takes events, so the relay goes on.
        for mismatch in set(map(str, mismatches)) - self._reported:
            self._reported.add(mismatch)
            log.warning("The topology differs", error=mismatch)
