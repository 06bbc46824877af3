"""The inbox: one row for each event that a consumer is done with."""

from collections.abc import Sequence

from fanline.database import Connection
from fanline.transactions.base import Transaction

# Sorted, so that two workers with copies of the same events cannot deadlock.
_ADD = """
    WITH added AS (
        INSERT INTO fanline.inbox (consumer, event_id)
        SELECT %(consumer)s, id FROM unnest(%(ids)b::text[]) AS id ORDER BY id COLLATE "C"
        ON CONFLICT DO NOTHING RETURNING event_id
    )
    SELECT unnest(%(ids)b::text[]) COLLATE "C" EXCEPT ALL SELECT event_id FROM added
"""
# Lateral, so that a plan made for an empty inbox still uses the key when it has millions of rows.
_FIND = """
    SELECT id FROM unnest(%(ids)b::text[]) AS id, LATERAL (
        SELECT FROM fanline.inbox WHERE consumer = %(consumer)s AND event_id = id LIMIT 1
    ) found
"""


async def add(db: Connection, consumer: str, ids: Sequence[str]) -> set[str]:
    """Adds distinct ids, and returns those that were there already."""
    cursor = await db.execute(_ADD, {"consumer": consumer, "ids": ids})
    return {event_id for (event_id,) in await cursor.fetchall()}


async def add_within(transaction: Transaction, consumer: str, ids: Sequence[str]) -> set[str]:
    """`add`, in a handler's transaction."""
    rows = await transaction.execute(_ADD, {"consumer": consumer, "ids": list(ids)})
    return {event_id for (event_id,) in rows}


async def find(db: Connection, consumer: str, ids: Sequence[str]) -> set[str]:
    cursor = await db.execute(_FIND, {"consumer": consumer, "ids": ids}, prepare=False)
    return {event_id for (event_id,) in await cursor.fetchall()}
