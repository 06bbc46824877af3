"""Accounts for the log's events in each service that subscribes, as far as its receipts go."""

from datetime import datetime
from typing import NamedTuple

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import parcels, subscribers
from fanline.store.event_log import BY_HASHING
from fanline.store.expiry import retention_period

# A stored parcel is forgotten after the retention, so older rows count only if they wait.
_FATES = """
    SELECT log.*, ''::text AS consumer, CASE
        WHEN is_stored THEN 'stored'
        WHEN row_id IS NOT NULL OR published_at >= fill_from THEN 'waiting'
        WHEN published_at > now() - %(retention)s THEN 'lost' END AS fate
    FROM fanline.event_log log JOIN fanline.subscriber_types USING (event_type) LEFT JOIN (
        SELECT row_id, bool_or(is_stored) AS is_stored FROM (
            SELECT unnest(ids), cut_at <= stored_until
            FROM fanline.parcels JOIN fanline.subscribers ON name = subscriber WHERE name = %(name)s
            UNION ALL SELECT id, false FROM fanline.unsent WHERE subscriber = %(name)s
        ) noted (row_id, is_stored) GROUP BY 1
    ) known ON row_id = log.id
    WHERE subscriber = %(name)s AND flowing AND target IS NULL AND published_at >= since
      AND published_at BETWEEN %(since)s AND %(until)s
"""
_COUNT = f"""
    SELECT count(*) FILTER (WHERE fate = 'stored'), count(*) FILTER (WHERE fate = 'waiting'),
           count(*) FILTER (WHERE fate = 'lost'),
           coalesce((array_agg(event_id) FILTER (WHERE fate = 'lost'))[1:%(named)s], '{{}}')
    FROM ({_FATES}) owed
"""
_REPAIR = parcels.ADD.format(rows=f"SELECT * FROM ({_FATES}) each WHERE fate = 'lost'")


class Tally(NamedTuple):
    stored: int
    waiting: int
    lost: int
    lost_ids: list[str]
    resent: int


async def tally(
    db: Connection, name: str, since: datetime, until: datetime, *, named: int, repair: bool
) -> Tally:
    where = {"name": name, "since": since, "until": until, "retention": retention_period()}
    async with db.transaction():
        await db.execute(BY_HASHING, prepare=False)
        [(stored, waiting, lost, ids)] = await fetch(db, _COUNT, where | {"named": named})
    resent = 0
    if repair and lost:
        async with subscribers.locked(db, name):
            await db.execute(BY_HASHING, prepare=False)
            resent = (await db.execute(_REPAIR, where, prepare=False)).rowcount
    return Tally(stored, waiting, lost, ids, resent)
