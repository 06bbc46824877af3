"""Refills the lanes of a consumer whose queues were missing, or that is owed earlier events.

The accounting proves each loss before it resends. A repair asks nobody and resends all that is
outstanding in one statement, which is several times faster.
"""

from fanline.logs import log
from fanline.outbox_relay.accounting.losses import RESENDING_LOCK
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import consumers, event_log, outbox

_REQUESTED = """
    SELECT name, repair_until FROM fanline.consumers
    WHERE repair_until < 'infinity' AND retired_at IS NULL
"""
_TRY_LOCK = f"SELECT WHERE pg_try_advisory_xact_lock({RESENDING_LOCK})"
# An event's latest row, since a replay may have mended its payload. It leaves what is held, and
# what has failed: the accounting resends that with its attempt and its time.
_REFILL = outbox.requeue("""
    SELECT DISTINCT ON (event_id, event_type)
           event_id, event_type, payload, occurred_at, vip, headers, key, seq, %(name)s AS target
    FROM fanline.outstanding(%(name)s) log
    WHERE published_at <= %(until)s AND NOT EXISTS (
        SELECT FROM fanline.held WHERE consumer = %(name)s AND event_id = log.event_id)
      AND NOT EXISTS (
        SELECT FROM fanline.expected
        WHERE consumer = %(name)s AND event_id = log.event_id AND due_at >= log.published_at)
    ORDER BY event_id, event_type, published_at DESC
""")


async def run_requested_repairs(db: Connection) -> bool:
    """False if one has to wait for an open pass, which may have published to a missing queue."""
    for name, until in await fetch(db, _REQUESTED):
        if await event_log.logged_until(db) < until:
            return False
        where = {"name": name, "until": until}
        async with db.transaction():
            alone = (await db.execute(_TRY_LOCK, where)).rowcount
            if not alone or (name, until) not in await fetch(db, _REQUESTED):
                continue
            await db.execute(event_log.BY_HASHING, prepare=False)
            resent = (await db.execute(_REFILL, where, prepare=False)).rowcount
            await consumers.finish_repair(db, name, until)
        if resent:
            log.warning("Resending what may have missed a queue", consumer=name, events=resent)
    return True
