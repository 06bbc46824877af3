"""Trips a breaker on purpose. Its workers stop as in a real outage, and the backlog waits."""

import asyncio
from contextlib import suppress
from datetime import datetime

import psycopg

from fanline.database import Connection, Pool
from fanline.errors import FanlineError
from fanline.settings import EnvironmentSettings
from operations.monitoring import find_consumer

DRILL = "A drill: nothing has failed, and it ends by itself."
"""Stands in the place of the error. A probe that really fails overwrites it."""
_CHECK_SECONDS = 0.5

_TRIP = """
    UPDATE fanline.consumers
    SET breaker_open_until = now() + %s * interval '1 second', breaker_opened_at = now(),
        breaker_probes = 0, breaker_error = %s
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
    if row := await (await db.execute(_TRIP, [seconds, DRILL, consumer])).fetchone():
        ends_at: datetime = row[0]
        return ends_at
    raise FanlineError(f"The breaker of {consumer} is open already. Wait, or reset it.")


async def end_when_due(pool: Pool) -> None:
    """A worker closes a breaker only after a probe, and an idle consumer has no event for one."""
    while True:
        with suppress(psycopg.Error):  # The next round tries again.
            async with pool.connection() as db:
                await db.execute(_END, [DRILL])
        await asyncio.sleep(_CHECK_SECONDS)
