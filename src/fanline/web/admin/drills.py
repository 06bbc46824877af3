"""Trips a breaker on purpose. Its workers stop as in a real outage, and the backlog waits."""

import asyncio
from contextlib import suppress
from datetime import datetime

import psycopg

from fanline.errors import FanlineError
from fanline.maintenance.monitoring import find_consumer
from fanline.postgres.database import Connection, Pool
from fanline.settings import EnvironmentSettings

DRILL = "A drill: nothing has failed, and it ends by itself."
"""Stands in the place of the error."""
_CHECK_SECONDS = 0.5

_TRIP = """
    UPDATE fanline.consumers
    SET drill_until = ends_at, breaker_open_until = ends_at, breaker_opened_at = now(),
        breaker_probes = 0, breaker_error = %s
    FROM (SELECT now() + %s * interval '1 second' AS ends_at) drill
    WHERE name = %s AND breaker_open_until IS NULL
    RETURNING breaker_open_until
"""
_END = """
    UPDATE fanline.consumers SET breaker_open_until = NULL, breaker_opened_at = NULL
    WHERE breaker_error = %s AND breaker_open_until <= now()
"""


class DrillSettings(EnvironmentSettings):
    allow_drills: bool = False


async def begin(db: Connection, consumer: str, seconds: float) -> datetime:
    """Returns when it will end."""
    await find_consumer(db, consumer)
    if row := await (await db.execute(_TRIP, [DRILL, seconds, consumer])).fetchone():
        ends_at: datetime = row[0]
        return ends_at
    raise FanlineError(f"The breaker of {consumer} is open already. Wait, or reset it.")


async def end_when_due(pool: Pool) -> None:
    """A worker would end it too, but the consumer may have none."""
    while True:
        with suppress(psycopg.Error):  # The next round tries again.
            async with pool.connection() as db:
                await db.execute(_END, [DRILL])
        await asyncio.sleep(_CHECK_SECONDS)
