"""Once a second, tells PostgreSQL about this worker, and learns whether it may consume."""

import asyncio
import os
import secrets
import socket
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime

from fanline import Consumer
from fanline.errors import ServerAway
from fanline.lifecycle import keep_running, wait_any
from fanline.postgres import database
from fanline.settings import Settings
from fanline.worker.breakers import Breakers
from fanline.worker.clock import Clock
from fanline.worker.lane import Lane

_BEAT_SECONDS = 1
_DEADLINE_SECONDS = 15

_BEAT = """
    WITH seen AS (
        INSERT INTO fanline.workers (id, consumer, host, pid, in_flight)
        VALUES (%(id)s, %(name)s, %(host)s, %(pid)s, %(in_flight)s)
        ON CONFLICT (id) DO UPDATE SET seen_at = now(), in_flight = excluded.in_flight
    ), counted AS (
        INSERT INTO fanline.outcome_counts AS total (consumer, outcome, count)
        SELECT %(name)s, * FROM unnest(%(outcomes)s::text[], %(counts)s::bigint[]) ORDER BY 2
        ON CONFLICT (consumer, outcome) DO UPDATE SET count = total.count + excluded.count
    )
    SELECT retired_at IS NOT NULL,
           paused_at IS NOT NULL OR (greatest(shed_until, drill_until) > now()) IS TRUE,
           -- Changes when the inbox may have lost rows: a restart, a restore, a TRUNCATE.
           concat_ws(':', current_database(), extract(epoch FROM pg_postmaster_start_time()),
                     (SELECT oid FROM pg_database WHERE datname = current_database()),
                     pg_relation_filenode('fanline.inbox'), generation),
           scoped_ids_since, roll_call_at, fanline.held_types(name),
           extract(epoch FROM clock_timestamp())::float,
           json_build_array(
               (SELECT coalesce(json_object_agg(handler, state), '{}') FROM fanline.breakers
                WHERE consumer = name),
               coalesce(extract(epoch FROM breaker_reset_at), 0),
               coalesce(extract(epoch FROM breaker_open_until), 0))::text,
           -- A lost heartbeat is not worth a flush to disk.
           set_config('synchronous_commit', 'off', true)
    FROM fanline.consumers WHERE name = %(name)s
"""
_GAVE_BACK = "UPDATE fanline.consumers SET gave_back_at = clock_timestamp() WHERE name = %s"
_LEAVE = "DELETE FROM fanline.workers WHERE id = %s OR seen_at < now() - interval '1 hour'"


class Heartbeat:
    def __init__(self, settings: Settings, consumer: Consumer, pool: database.Pool) -> None:
        self.worker_id = secrets.token_hex(8)
        self.clock = Clock()
        self._hurry = asyncio.Event()
        self.breakers = Breakers(consumer, self.clock, self._hurry.set)
        self.counts: Counter[str] = Counter()
        """Outcomes since the last beat."""
        self.lanes: list[Lane] = []
        """Those that the worker consumes now."""
        self.inbox_stamp = ""
        """Names the inbox as it is now. Empty while the database is away."""
        self.retired = False
        self.scoped_ids_since: datetime | None = None
        self.held_types: set[str] = set()
        self.roll_call: datetime | None = None
        self.roll_called = asyncio.Event()
        self.changed = asyncio.Event()
        """Set when `may_consume` or a breaker may have changed. Its one waiter clears it."""
        self._settings = settings
        self._consumer = consumer.name
        self._pool = pool
        self._paused = self._gave_back = False
        self._connected_at = 0.0

    @property
    def connected(self) -> bool:
        return bool(self.inbox_stamp)

    @property
    def seconds_connected(self) -> float:
        return time.monotonic() - self._connected_at if self.connected else 0

    @property
    def may_consume(self) -> bool:
        return self.connected and not (self._paused or self.retired)

    def note_giving_back(self) -> None:
        self.lanes, self._gave_back = [], True
        self._hurry.set()

    async def run(self) -> None:
        await keep_running(self._beat_on, asyncio.Event())

    async def leave(self) -> None:
        """Stores the last counts, if the database is there."""
        with suppress(ServerAway):
            async with database.deadline(self._settings, 3), self._pool.connection() as db:
                await self._beat(db)
                await db.execute(_LEAVE, [self.worker_id])

    async def _beat_on(self) -> None:
        try:
            async with database.connection(self._settings) as db:
                self._connected_at = time.monotonic()
                while True:
                    self._hurry.clear()
                    async with database.deadline(self._settings, _DEADLINE_SECONDS):
                        await self._beat(db)
                    await wait_any(self._hurry, timeout=_BEAT_SECONDS)
        except ServerAway:
            if self.inbox_stamp:
                self.inbox_stamp = ""
                self.changed.set()
                await self._pool.drain()  # Its connections have most likely died too.
            raise

    async def _beat(self, db: database.Connection) -> None:
        before, counts = self.may_consume, +self.counts
        if self._gave_back:
            await db.execute(_GAVE_BACK, [self._consumer])
            self._gave_back = False
        asked = time.monotonic()
        cursor = await db.execute(
            _BEAT,
            {
                "id": self.worker_id,
                "name": self._consumer,
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "in_flight": sum(len(lane.unacked) for lane in self.lanes),
                "outcomes": list(counts),
                "counts": list(counts.values()),
            },
        )
        self.counts.subtract(counts)
        if row := await cursor.fetchone():
            self.retired, self._paused, stamp, self.scoped_ids_since, roll_call, *row = row
            held_types, now, breakers, _ = row
            self.clock.set(now, asked)
            self.held_types = set(held_types)
            if roll_call != self.roll_call:
                self.roll_call = roll_call
                self.roll_called.set()
            await self.breakers.share(db, breakers)
            self.inbox_stamp = stamp
        else:
            self.retired = True
        if self.retired or before != self.may_consume or self.breakers.is_any_open:
            self.changed.set()
