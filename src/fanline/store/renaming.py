"""Gives all rows of a consumer to another name. It alone writes many tables, in one transaction."""

from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, read_committed
from fanline.store import consumers, held, places, watermarks
from fanline.store.event_log import PUBLISHING_LOCK

# Each table with the columns that, with the consumer, name one row. If the new name has that row
# already, its own stays.
KEYS = {
    "inbox": "event_id",
    "attempts": "event_id replay_id attempt outcome",
    "expected": "event_id",
    "recalls": "event_id due",
    "held": "id",
    "packs": "vip id",
    "gates": "for_key value handler",
    "limit_overrides": "handler value",
    "withdrawn": "event_id event_type",
    "dead_letters": "event_id event_type",
    "crash_marks": "event_id worker",
    "breakers": "handler",
    "rewinds": "request",
    "outcome_counts": "outcome",
    "orphans": "id",
    "history_requests": "id",
    "jobs": "name",
    "job_runs": "job tick",
}
_MOVE = """
    UPDATE fanline.{table} old SET consumer = %(new)s WHERE consumer = %(old)s AND NOT EXISTS (
        SELECT FROM fanline.{table} own WHERE own.consumer = %(new)s AND {same})
"""
_DROP = "DELETE FROM fanline.{table} WHERE consumer = %(old)s"
_RETARGET = "UPDATE fanline.{table} SET target = %(new)s WHERE target = %(old)s"
_SUBSCRIBE = """
    INSERT INTO fanline.{table} AS own
    SELECT %(new)s, event_type, since, pack_size FROM fanline.{table} WHERE consumer = %(old)s
    ON CONFLICT (consumer, event_type) DO UPDATE SET since = least(own.since, excluded.since)
"""


async def move_rows(db: Connection, old: str, new: str) -> None:
    """Call it while no worker of either runs."""
    names, began = {"old": old, "new": new}, await clock(db)
    async with read_committed(db):
        await db.execute(held.JOIN_GATES, names)
        for table, key in KEYS.items():
            same = " AND ".join(f"own.{column} = old.{column}" for column in key.split())
            await db.execute(_MOVE.format(table=table, same=same), names, prepare=False)
            await db.execute(_DROP.format(table=table), names)
        await db.execute(held.RECOUNT, {"name": new})
        await db.execute(_RETARGET.format(table="event_log"), names)
        # The relays wait only from here on, and the log is searched again only for their last rows.
        await db.execute(f"SELECT pg_advisory_xact_lock({PUBLISHING_LOCK})")
        lately = " AND published_at > %(began)s - interval '5 minutes'"
        await db.execute(_RETARGET.format(table="event_log") + lately, names | {"began": began})
        await db.execute(_RETARGET.format(table="outbox"), names)
        await db.execute(_SUBSCRIBE.format(table="subscriptions"), names)
        for name in (old, new):  # The accounting begins anew, where the subscriptions do.
            await db.execute(watermarks.DROP_CONSUMER, {"name": name})
            await db.execute(places.DROP_CONSUMER, {"name": name})
        await consumers.finish_rename(db, old, new)
