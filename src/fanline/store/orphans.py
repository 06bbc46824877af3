"""The table `orphans`: messages that a take-over found, and of which the database has no record."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from fanline.postgres.database import Connection
from fanline.store.expiry import old_rows

expire = old_rows("orphans", "set_aside_at < %(cutoff)s", keep_at_least=timedelta(days=30))

_INSERT = """
    INSERT INTO fanline.orphans (queue, consumer, event_id, event_type, headers, body)
    SELECT * FROM (VALUES (%s, %s, %s::text, %s, %s::jsonb, %s::bytea))
        AS found (queue, consumer, id)
    WHERE NOT EXISTS (SELECT FROM fanline.erased WHERE event_id = found.id)
"""


async def insert(db: Connection, rows: Iterable[Sequence[object]]) -> None:
    async with db.transaction():
        await db.cursor().executemany(_INSERT, rows)
