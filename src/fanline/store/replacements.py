"""The record of what `declare --migrate` is replacing, which keeps everybody else's hands off."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from fanline.postgres.database import Connection
from fanline.topology.layout import Binding, Exchange, Queue

PAUSED_BY = "fanline topology declare --migrate"

_LOCK = "hashtext('fanline'), hashtext('topology')"
_SHARE_LOCK = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock_shared({_LOCK})
"""
# It only tries, since waiting in line would hold up the relays behind it.
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_LOCK})"
_UNFINISHED = "SELECT kind, name FROM fanline.replacements ORDER BY started_at"
_BEGIN = "INSERT INTO fanline.replacements (kind, name, bindings) VALUES (%s, %s, %s::json)"
_SAVED = "SELECT bindings::text FROM fanline.replacements WHERE kind = %s AND name = %s"
_FINISH = "DELETE FROM fanline.replacements WHERE kind = %s AND name = %s"
# A person's pause is neither taken over nor ended.
_PAUSE = """
    UPDATE fanline.consumers SET paused_at = now(), paused_by = %s
    WHERE name = %s AND paused_at IS NULL
"""
_RESUME = "UPDATE fanline.consumers SET paused_at = NULL, paused_by = NULL WHERE paused_by = %s"


async def unfinished(db: Connection) -> list[tuple[str, str]]:
    """Each as (noun, name)."""
    return await (await db.execute(_UNFINISHED)).fetchall()


@asynccontextmanager
async def none_beginning(db: Connection) -> AsyncIterator[list[tuple[str, str]]]:
    """A transaction during which no replacement begins. Yields those that have begun."""
    async with db.transaction():
        await db.execute(_SHARE_LOCK, prepare=False)
        yield await unfinished(db)


async def try_to_begin(db: Connection, thing: Exchange | Queue, bindings: list[Binding]) -> bool:
    """False while somebody is declaring."""
    async with db.transaction():
        if await (await db.execute(_TRY_LOCK)).fetchone() != (True,):
            return False
        await db.execute(_BEGIN, [thing.noun, thing.name, msgspec.json.encode(bindings).decode()])
    return True


async def begin(db: Connection, kind: str, name: str, bindings: str = "[]") -> bool:
    """False while somebody is declaring."""
    async with db.transaction():
        if await (await db.execute(_TRY_LOCK)).fetchone() != (True,):
            return False
        await db.execute(_BEGIN, [kind, name, bindings])
    return True


async def saved_bindings(db: Connection, thing: Exchange | Queue) -> list[Binding] | None:
    """None if its replacement has not begun."""
    row = await (await db.execute(_SAVED, [thing.noun, thing.name])).fetchone()
    return row and [Binding(**fields) for fields in msgspec.json.decode(row[0])]


async def finish(db: Connection, noun: str, name: str) -> None:
    await db.execute(_FINISH, [noun, name])


async def pause(db: Connection, consumer: str) -> None:
    await db.execute(_PAUSE, [PAUSED_BY, consumer])


async def resume(db: Connection) -> None:
    await db.execute(_RESUME, [PAUSED_BY])
