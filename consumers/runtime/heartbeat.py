"""Once a second, tells PostgreSQL about this worker, and learns whether it may consume."""

import asyncio
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import structlog

from consumers.runtime.breaker import Breaker
from fanline import database
from fanline.errors import ServerAway
from fanline.lifecycle import keep_running, wait_any
from fanline.settings import Settings

log = structlog.get_logger()

Mode = Literal["consume", "probe", "hold"]
_BEAT_SECONDS = 1
_DEADLINE_SECONDS = 15

_BEAT = """
    WITH seen AS (
        INSERT INTO fanline.workers (id, consumer, host, pid, in_flight, successes, outages)
        VALUES (%(id)s, %(name)s, %(host)s, %(pid)s, %(in_flight)s, %(successes)s, %(outages)s)
        ON CONFLICT (id) DO UPDATE
        SET seen_at = now(), in_flight = excluded.in_flight,
            successes = excluded.successes, outages = excluded.outages
    ), counted AS (
        INSERT INTO fanline.outcome_counts AS total (consumer, outcome, count)
        SELECT %(name)s, * FROM unnest(%(outcomes)s::text[], %(counts)s::bigint[]) ORDER BY 2
        ON CONFLICT (consumer, outcome) DO UPDATE SET count = total.count + excluded.count
    )
    SELECT retired_at IS NOT NULL, paused_at IS NOT NULL OR (shed_until > now()) IS TRUE,
           CASE WHEN breaker_open_until IS NULL THEN 'closed'
                WHEN breaker_open_until > now() THEN 'open' ELSE 'half-open' END,
           others.successes, others.outages,
           -- Changes when the inbox may have lost rows: a restart, a restore, a TRUNCATE.
           concat_ws(':', current_database(), extract(epoch FROM pg_postmaster_start_time()),
                     (SELECT oid FROM pg_database WHERE datname = current_database()),
                     pg_relation_filenode('fanline.inbox'), generation),
           -- A lost heartbeat is not worth a flush to disk.
           set_config('synchronous_commit', 'off', true)
    FROM fanline.consumers, (
        SELECT coalesce(sum(successes), 0) AS successes, coalesce(sum(outages), 0) AS outages
        FROM fanline.workers
        WHERE consumer = %(name)s AND id <> %(id)s AND seen_at > now() - interval '3 seconds'
    ) others
    WHERE name = %(name)s
"""
_STORE_VERDICT = {
    "open": """
        UPDATE fanline.consumers
        SET breaker_open_until = now() + interval '2 seconds', breaker_opened_at = now(),
            breaker_probes = 0, breaker_error = %(error)s
        WHERE name = %(name)s AND breaker_open_until IS NULL
    """,
    "reopen": """
        UPDATE fanline.consumers
        SET breaker_open_until = now() + least(2 * (breaker_probes + 2), 15) * interval '1 second',
            breaker_probes = breaker_probes + 1, breaker_error = %(error)s
        WHERE name = %(name)s AND breaker_open_until <= now()
    """,
    "close": """
        UPDATE fanline.consumers SET breaker_open_until = NULL, breaker_opened_at = NULL
        WHERE name = %(name)s AND breaker_open_until <= now()
    """,
}
_LEAVE = "DELETE FROM fanline.workers WHERE id = %s OR seen_at < now() - interval '1 hour'"


class Heartbeat:
    def __init__(self, settings: Settings, consumer: str, pool: database.Pool) -> None:
        self.worker_id = secrets.token_hex(8)
        self.breaker = Breaker(self._on_verdict)
        self.counts: Counter[str] = Counter()
        """Outcomes since the last beat."""
        self.in_flight: Callable[[], int] = lambda: 0
        self.inbox_stamp = ""
        """Names the inbox as it is now. Empty while the database is away."""
        self.retired = False
        self.changed = asyncio.Event()
        """Set when `mode` may have changed. Its one waiter clears it."""
        self._settings = settings
        self._consumer = consumer
        self._pool = pool
        self._paused = False
        self._hurry = asyncio.Event()

    @property
    def connected(self) -> bool:
        return bool(self.inbox_stamp)

    @property
    def mode(self) -> Mode:
        if self._paused or self.retired or not self.connected or self.breaker.state == "open":
            return "hold"
        return "consume" if self.breaker.state == "closed" else "probe"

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
        before = (self.mode, self.breaker.state)
        while verdict := self.breaker.verdict:
            await db.execute(
                _STORE_VERDICT[verdict], {"name": self._consumer, "error": self.breaker.error}
            )
            if self.breaker.verdict == verdict:
                self.breaker.verdict = None
        counts = +self.counts
        successes, outages = self.breaker.counts()
        cursor = await db.execute(
            _BEAT,
            {
                "id": self.worker_id,
                "name": self._consumer,
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "in_flight": self.in_flight(),
                "successes": successes,
                "outages": outages,
                "outcomes": list(counts),
                "counts": list(counts.values()),
            },
        )
        self.counts.subtract(counts)
        if row := await cursor.fetchone():
            self.retired, self._paused, state, successes, outages, self.inbox_stamp, _ = row
            self.breaker.adopt(state, (successes, outages))
        else:
            self.retired = True
        if self.retired or before != (self.mode, self.breaker.state):
            self.changed.set()

    def _on_verdict(self) -> None:
        if self.breaker.state == "open":
            log.warning("The breaker is open", consumer=self._consumer, error=self.breaker.error)
        else:
            log.info("The breaker is closed", consumer=self._consumer)
        self._hurry.set()
        self.changed.set()
