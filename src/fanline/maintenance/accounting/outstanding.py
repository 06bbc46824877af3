"""The transaction that a statement on `fanline.outstanding` needs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fanline.postgres.database import Connection

# The planner expects next to nothing to be outstanding, and the outbox has no index on the
# event's id. Left alone, it would scan the whole outbox once for each outstanding event.
_BEGIN = """
    SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
    SET LOCAL enable_nestloop = off; SET LOCAL jit = off; SET LOCAL work_mem = '64MB'
"""


@asynccontextmanager
async def linear_snapshot(db: Connection) -> AsyncIterator[None]:
    """One snapshot, in which each statement reads each table once."""
    async with db.transaction():
        await db.execute(_BEGIN, prepare=False)
        yield
