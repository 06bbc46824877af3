"""The writer of `unsent` and `parcels`, with `parcels.sql`: log rows on their way to a subscriber.

The statements that are text take the subscriber as `%(name)s`, and run while its row is locked.
"""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from psycopg.errors import LockNotAvailable

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store.expiry import old_rows

PARCEL_ROWS = 5000
PARCEL_BYTES = 1024 * 1024
WINDOW_BYTES = 64 * 1024 * 1024
"""What a subscriber may have under way without a receipt, and so the most that the broker holds."""
EXACT_ROWS = 200_000

ADD = """
    INSERT INTO fanline.unsent
        (published_at, id, seq, bytes, is_normal, subscriber, target, event_type, key)
    SELECT published_at, id, seq, bytes, NOT vip OR consumer <> '', %(name)s, consumer,
           event_type, key
    FROM ({rows}) owed ON CONFLICT DO NOTHING
"""
"""`rows` selects log rows, each with the `consumer` that it is for, or ''."""
DROP_STOPPED = """
    DELETE FROM fanline.unsent WHERE subscriber = %(name)s AND event_type NOT IN (
        SELECT event_type FROM fanline.subscriber_types WHERE subscriber = %(name)s AND flowing)
"""
UNSTORED = """fanline.parcels parcel WHERE subscriber = %(name)s
    AND cut_at > (SELECT stored_until FROM fanline.subscribers WHERE name = %(name)s)"""
DROP_UNSTORED = f"DELETE FROM {UNSTORED}"
TAKE_BACK = ADD.format(
    rows=f"""SELECT log.*, coalesce(meant.target, '') AS consumer
        FROM (SELECT * FROM {UNSTORED}) unstored,
             unnest(times, ids, targets) AS meant (at, id, target), LATERAL (
                 SELECT * FROM fanline.event_log WHERE (published_at, id) = (at, meant.id) OFFSET 0
             ) log
        WHERE event_type IN (SELECT event_type FROM fanline.subscriber_types
                             WHERE subscriber = %(name)s AND flowing)"""
)
"""Has the events of unconfirmed parcels wait for new ones."""

_CUT = "SELECT * FROM fanline.cut_parcel(%s, %s, %s, %s)"
_AGAIN = f"""
    SELECT cut_at, id, after, fanline.body_of(parcel) FROM (
        SELECT *, sum(bytes) OVER (ORDER BY cut_at) - bytes AS bytes_before FROM (
            SELECT parcel, * FROM {UNSTORED} AND cut_at > %(after)s AND cut_at <= %(until)s
            ORDER BY cut_at LIMIT 250) first
    ) sized WHERE bytes_before < {PARCEL_BYTES} ORDER BY cut_at
"""
# They outlast their receipt, for a subscriber whose database is restored from a backup.
expire = old_rows(
    "parcels",
    """cut_at < %(cutoff)s
       AND cut_at <= (SELECT stored_until FROM fanline.subscribers WHERE name = subscriber)""",
)


class Parcel(NamedTuple):
    id: str
    after: str
    body: bytes


async def cut(db: Connection, name: str) -> tuple[Parcel | None, bool]:
    """The next parcel, which is committed, and whether more may be waiting."""
    values = [name, PARCEL_ROWS, PARCEL_BYTES, WINDOW_BYTES]
    # A long copy from the log must not hold up the other subscribers.
    with suppress(LockNotAvailable):
        for *parcel, is_full in await fetch(db, _CUT, values, binary=True):
            return Parcel(*parcel), is_full
    return None, False


async def unstored(
    db: Connection, name: str, after: datetime, until: datetime
) -> dict[datetime, Parcel]:
    """The first few that were cut in that time, by when they were."""
    where = {"name": name, "after": after, "until": until}
    rows = await fetch(db, _AGAIN, where, binary=True, prepare=False)
    return {cut_at: Parcel(*parcel) for cut_at, *parcel in rows}
