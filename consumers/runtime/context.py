"""What the parts of one worker share, for as long as its process lives."""

from asyncio import Event
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from consumers.runtime.attempt_log import AttemptLog
from consumers.runtime.crashes import Marks
from consumers.runtime.heartbeat import Heartbeat
from consumers.runtime.meters import Meters
from consumers.runtime.redis_keys import Leases, ProcessedKeys
from consumers.runtime.time_limit import TimeLimit
from fanline import Consumer, database
from fanline.errors import ServerAway
from fanline.settings import Settings
from topology.layout import Layout
from topology.publisher import Publisher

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
