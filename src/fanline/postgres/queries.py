"""Short ways to run fanline's own statements."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, cast

from psycopg import AsyncConnection
from psycopg.abc import Params

UNLESS_FROZEN = "SET LOCAL idle_in_transaction_session_timeout = '15s'"
BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
"""Or the planner may trust statistics from when a table was empty, and read it whole."""


async def fetch(
    db: AsyncConnection[Any], query: str, values: Params | None = None, **options: Any
) -> list[Any]:
    """No rows for a statement that returns none. The options are those of `execute`."""
    cursor = await db.execute(query, values, **options)
    return [] if cursor.rownumber is None else await cursor.fetchall()


async def fetch_value(db: AsyncConnection[Any], query: str, values: Params | None = None) -> Any:
    [(value,)] = await fetch(db, query, values)
    return value


async def fetch_by_index(
    db: AsyncConnection[Any], query: str, values: Params, setup: str = ""
) -> list[Any]:
    async with db.transaction():
        await db.execute(f"{BY_INDEX}; {setup}", prepare=False)
        return await fetch(db, query, values, prepare=False)


async def clock(db: AsyncConnection[Any]) -> datetime:
    """PostgreSQL's time is the one that all processes share."""
    return cast(datetime, await fetch_value(db, "SELECT clock_timestamp()"))


@asynccontextmanager
async def read_committed(db: AsyncConnection[Any], setup: str = "") -> AsyncIterator[None]:
    """A transaction that sees what was committed while it waited for a lock, in any database."""
    async with db.transaction():
        await db.execute(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {setup}", prepare=False)
        yield
