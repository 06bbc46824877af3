"""The table `replacements`: what `declare --migrate` is replacing, and nobody else may declare."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fanline.postgres.database import Connection
from fanline.postgres.queries import read_committed

_LOCK = "hashtext('fanline'), hashtext('topology')"
# It only tries the lock, since waiting in line would hold up the relays behind it.
_BEGIN = f"""
    INSERT INTO fanline.replacements (kind, name, bindings)
    SELECT %s, %s, %s::json WHERE pg_try_advisory_xact_lock({_LOCK})
"""


async def unfinished(db: Connection) -> dict[tuple[str, str], str]:
    """The saved bindings as JSON, by (kind, name), oldest first."""
    sql = "SELECT kind, name, bindings::text FROM fanline.replacements ORDER BY started_at"
    return {(kind, name): bindings async for kind, name, bindings in await db.execute(sql)}


@asynccontextmanager
async def none_beginning(db: Connection) -> AsyncIterator[dict[tuple[str, str], str]]:
    """A transaction during which no replacement begins. Yields those that have begun."""
    async with read_committed(db, f"SELECT pg_advisory_xact_lock_shared({_LOCK})"):
        yield await unfinished(db)


async def begin(db: Connection, kind: str, name: str, bindings: str = "[]") -> bool:
    """False while somebody is declaring."""
    return bool((await db.execute(_BEGIN, [kind, name, bindings])).rowcount)


async def finish(db: Connection, kind: str, name: str) -> None:
    await db.execute("DELETE FROM fanline.replacements WHERE kind = %s AND name = %s", [kind, name])
