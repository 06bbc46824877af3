"""The table `unsubscribed`: counts of the events whose type nobody subscribed to."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from psycopg.rows import class_row

from fanline.postgres.database import Connection
from fanline.store.expiry import old_rows

MAX_TYPES = 1000

END_SUBSCRIBED = """
    DELETE FROM fanline.unsubscribed WHERE event_type IN (
        SELECT event_type FROM fanline.unsubscribed
        WHERE event_type IN (SELECT event_type FROM fanline.subscriptions) FOR UPDATE SKIP LOCKED)
    RETURNING *
"""
END = "DELETE FROM fanline.unsubscribed WHERE event_type = ANY(%(allowed)s)"
"""For types that have begun to flow to another service."""
expire = old_rows("unsubscribed", "last_at < %(cutoff)s", keep_at_least=timedelta(hours=1))
_TRIM = """
    DELETE FROM fanline.unsubscribed WHERE event_type IN (
        SELECT event_type FROM fanline.unsubscribed
        WHERE (SELECT count(*) FROM fanline.unsubscribed) > %(most)s
        ORDER BY last_at DESC, event_type OFFSET %(most)s FOR UPDATE SKIP LOCKED)
"""
_LIST = """
    SELECT event_type, events, first_at, last_at FROM fanline.unsubscribed
    ORDER BY last_at DESC, event_type LIMIT %s
"""


@dataclass(frozen=True)
class Unsubscribed:
    event_type: str
    events: int
    first_at: datetime
    last_at: datetime


async def list_unsubscribed(db: Connection) -> list[Unsubscribed]:
    cursor = await db.cursor(row_factory=class_row(Unsubscribed)).execute(_LIST, [MAX_TYPES])
    return await cursor.fetchall()


async def trim(db: Connection) -> None:
    """A program may put an id into its types, and so make a new one with each event."""
    await db.execute(_TRIM, {"most": MAX_TYPES})
