"""What the sender and each source's intake share while the relay is connected."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import psycopg

from fanline.amqp.connection import Broker
from fanline.amqp.publisher import Publisher
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.services.messages import Sent
from fanline.settings import Settings
from fanline.splitting import split
from fanline.store import outbox
from fanline.text import one_line
from fanline.topology.layout import Layout

REFUSALS = (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.StatementTooComplex)
"""What PostgreSQL says of an event that it cannot store."""
_STATEMENT_SECONDS = 60


@dataclass(frozen=True)
class Link:
    settings: Settings
    layout: Layout
    pool: database.Pool
    broker: Broker
    publisher: Publisher
    hint_relay: Callable[[], None]

    @asynccontextmanager
    async def connection(self, seconds: float = _STATEMENT_SECONDS) -> AsyncIterator[Connection]:
        async with database.deadline(self.settings, seconds), self.pool.connection() as db:
            yield db


async def add_to_outbox(
    db: Connection, events: list[Sent], on_refused: Callable[[Sent, str], Awaitable[None]]
) -> None:
    """In their order, inside the caller's transaction. One that is refused holds up no other."""
    try:
        async with db.transaction():
            await db.execute(outbox.INSERT_RECEIVED, {"events": msgspec.json.encode(events)})
    except REFUSALS as error:
        if len(events) == 1:
            why = one_line(error.diag.message_primary)
            return await on_refused(events[0], f"PostgreSQL refused it: {why}.")
        for part, _ in split(events):
            await add_to_outbox(db, part, on_refused)
    return None
