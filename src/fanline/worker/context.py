"""What the parts of one worker share, for as long as its process lives."""

from asyncio import Event
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fanline import Consumer
from fanline.amqp.publisher import Publisher
from fanline.errors import ServerAway
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology.layout import Layout
from fanline.worker.attempt_log import AttemptLog
from fanline.worker.crashes import Marks
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.meters import Meters
from fanline.worker.redis_keys import Leases, ProcessedKeys
from fanline.worker.time_limit import TimeLimit

_OWN_STATEMENT_SECONDS = 30


@dataclass(frozen=True)
class Context:
    settings: Settings
    consumer: Consumer
    layout: Layout
    tiers_ms: list[int]
    stop: Event
    pool: database.Pool
    side_pool: database.Pool
    """For the events of a failed batch, while they run side by side."""
    publisher: Publisher
    relay_hint: database.RelayHint
    heartbeat: Heartbeat
    time_limit: TimeLimit
    marks: Marks
    attempts: AttemptLog
    processed: ProcessedKeys
    leases: Leases | None
    meters: Meters

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[database.Connection]:
        """For the worker's own short statements. Raises `ServerAway`."""
        async with (
            database.deadline(self.settings, _OWN_STATEMENT_SECONDS),
            self.pool.connection() as db,
        ):
            yield db

    async def catch_up(self) -> None:
        """Records failures and clears crash marks. In an outage they wait for the next call."""
        if self.heartbeat.connected and (self.attempts.has_unwritten or self.marks.has_stale):
            with suppress(ServerAway):
                async with self.connection() as db:
                    if self.attempts.has_unwritten:
                        await self.attempts.write(db)
                    if self.marks.has_stale:
                        await self.marks.clear(db)
