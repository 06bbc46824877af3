"""The table `orphans`: messages that a take-over found, and of which the database has no record."""

from collections.abc import Iterable, Sequence

from fanline.postgres.database import Connection

EXPIRE = """
    DELETE FROM fanline.orphans WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.orphans WHERE set_aside_at < %(cutoff)s LIMIT %(rows)s))
"""
_INSERT = """
    INSERT INTO fanline.orphans (queue, consumer, event_id, event_type, headers, body)
    VALUES (%s, %s, %s, %s, %s, %s)
"""


async def insert(db: Connection, rows: Iterable[Sequence[object]]) -> None:
    async with db.transaction():
        await db.cursor().executemany(_INSERT, rows)
