"""Events that were published while nobody subscribed to their type. `move_to_log` counts them."""

from dataclasses import dataclass
from datetime import datetime

import structlog
from psycopg.rows import class_row

from fanline.postgres.database import Connection

log = structlog.get_logger()

MAX_TYPES = 1000

_LIST = """
    SELECT event_type, events, first_at, last_at FROM fanline.unsubscribed
    ORDER BY last_at DESC, event_type LIMIT %s
"""
# Nothing before `first_at` is handed over, since an earlier subscriber may have been owed it.
# The consumers of one registration have the same `since`. They are locked in the order in which
# they register. Whoever declares their queues next ends the 'infinity', and the relay resends.
_HAND_OVER = """
    WITH ended AS (
        DELETE FROM fanline.unsubscribed WHERE event_type IN (
            SELECT event_type FROM fanline.unsubscribed
            WHERE event_type IN (SELECT event_type FROM fanline.subscriptions)
            FOR UPDATE SKIP LOCKED)
        RETURNING *
    ), first AS (
        SELECT name, event_type, first_at, last_at,
               least(since, greatest(first_at, since - interval '1 hour')) AS owed_since
        FROM ended JOIN fanline.subscriptions wanted USING (event_type)
        JOIN fanline.consumers ON name = consumer
        WHERE since = (SELECT min(since) FROM fanline.subscriptions
                       WHERE event_type = wanted.event_type)
        ORDER BY name FOR NO KEY UPDATE OF consumers
    ), set_back AS (
        UPDATE fanline.subscriptions wanted SET since = least(since, owed_since) FROM first
        WHERE consumer = name AND wanted.event_type = first.event_type AND last_at >= owed_since
    ), repaired AS (
        UPDATE fanline.consumers SET repair_until = 'infinity'
        WHERE name IN (SELECT name FROM first WHERE last_at >= owed_since)
    )
    SELECT name, event_type, first_at, first_at < owed_since FROM first
"""
_TRIM = """
    DELETE FROM fanline.unsubscribed WHERE event_type IN (
        SELECT event_type FROM fanline.unsubscribed
        ORDER BY last_at DESC, event_type OFFSET %s FOR UPDATE SKIP LOCKED)
"""
_COUNT = "SELECT count(*) FROM fanline.unsubscribed"
EXPIRE = """
    DELETE FROM fanline.unsubscribed WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.unsubscribed
        WHERE last_at < least(%(cutoff)s, now() - interval '1 hour')
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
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


async def hand_to_first_subscribers(db: Connection) -> bool:
    """Makes a type's first subscribers owed its last hour. Returns whether there were any."""
    handed = await (await db.execute(_HAND_OVER)).fetchall()
    for consumer, event_type, first_at, some_are_older in handed:
        if some_are_older:
            log.warning(
                "A new subscriber gets only the last hour of the events that nobody subscribed to",
                consumer=consumer,
                event_type=event_type,
                remedy=f"For the rest run `fanline rewind {consumer} --type {event_type} "
                f"--since {first_at.isoformat()}`.",
            )
    return bool(handed)


async def trim(db: Connection) -> None:
    """A program may put an id into its types, and so make a new one with each event."""
    [(types,)] = await (await db.execute(_COUNT)).fetchall()
    if types > MAX_TYPES:
        await db.execute(_TRIM, [MAX_TYPES])
