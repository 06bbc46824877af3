"""Resends from the event log what a consumer's queues may have lost."""

from datetime import datetime

import psycopg
import structlog

from fanline.outbox_relay.batch import PUBLISHING_LOCK
from fanline.postgres.database import Connection, hint_relay

log = structlog.get_logger()

_REQUESTED = """
    SELECT name, repair_until FROM fanline.consumers
    WHERE repair_until < 'infinity' AND retired_at IS NULL
"""
_ONLY_REPAIRER = "SELECT pg_try_advisory_xact_lock(hashtext('fanline.repair'), hashtext(%s))"
_STILL_REQUESTED = "SELECT FROM fanline.consumers WHERE name = %s AND repair_until = %s"
# A request that was renewed meanwhile stays.
_FULFIL = "UPDATE fanline.consumers SET repair_until = NULL WHERE name = %s AND repair_until = %s"
# The outbox has no index on event ids, and its statistics are always stale. A nested loop would
# scan it once for each event.
_BY_HASHING = "SET LOCAL enable_nestloop = off; SET LOCAL jit = off; SET LOCAL work_mem = '64MB'"
# An event's latest row, since a replay may have mended its payload.
_RESEND = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, occurred_at, vip, headers, target)
    SELECT DISTINCT ON (event_id, event_type)
           event_id, event_type, payload, occurred_at, vip, headers, %(consumer)s
    FROM fanline.outstanding(%(consumer)s) log
    WHERE published_at <= %(until)s AND NOT EXISTS (
        SELECT FROM fanline.held WHERE consumer = %(consumer)s AND event_id = log.event_id)
      AND NOT EXISTS (
        SELECT FROM fanline.expected
        WHERE consumer = %(consumer)s AND event_id = log.event_id AND due_at >= log.published_at)
    ORDER BY event_id, event_type, published_at DESC
"""


async def resend_outstanding(db: Connection, consumer: str, until: datetime) -> int:
    """Puts back into the outbox what is outstanding and was published by then.

    It leaves what is held, and what has failed: the accounting resends that with its attempt and
    its time. Call it inside a transaction.
    """
    await db.execute(_BY_HASHING, prepare=False)
    cursor = await db.execute(_RESEND, {"consumer": consumer, "until": until}, prepare=False)
    return cursor.rowcount


async def run_requested_repairs(db: Connection) -> None:
    requests = await (await db.execute(_REQUESTED)).fetchall()
    if not requests or not await _earlier_passes_ended(db):
        return
    for consumer, until in requests:
        async with db.transaction():
            alone = await (await db.execute(_ONLY_REPAIRER, [consumer])).fetchone() == (True,)
            if not alone or not (await db.execute(_STILL_REQUESTED, [consumer, until])).rowcount:
                continue
            resent = await resend_outstanding(db, consumer, until)
            await db.execute(_FULFIL, [consumer, until])
        if resent:
            log.warning("Resending what may have missed a queue", consumer=consumer, events=resent)
            await hint_relay(db)


async def _earlier_passes_ended(db: Connection) -> bool:
    """A pass that is still open may have published to the missing queue, and not logged it yet."""
    try:
        async with db.transaction():
            await db.execute("SET LOCAL lock_timeout = '500ms'")
            await db.execute(f"SELECT pg_advisory_xact_lock({PUBLISHING_LOCK})")
    except psycopg.errors.LockNotAvailable:
        return False
    return True
