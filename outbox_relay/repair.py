"""Refills the lanes of a consumer for which somebody has requested a repair."""

import structlog

from fanline.outbox_relay.accounting import losses
from fanline.outbox_relay.accounting.locating import Lane, Observation
from fanline.outbox_relay.accounting.owed import LANES, OwedEvents
from fanline.postgres.database import Connection
from fanline.store import consumers, event_log

log = structlog.get_logger()

_REQUESTED = """
    SELECT name, repair_until FROM fanline.consumers
    WHERE repair_until < 'infinity' AND retired_at IS NULL
"""
_OLDEST = "SELECT min(published_at) FROM fanline.outstanding(%s)"


async def run_requested_repairs(db: Connection) -> bool:
    """The accounting resends as if it had seen the lanes empty. False if a repair has to wait."""
    for name, until in await (await db.execute(_REQUESTED)).fetchall():
        # A pass that is still open may have published to the missing queue, and not logged it.
        if await event_log.logged_until(db) < until:
            return False
        # A type's first subscriber is owed events from before its watermarks.
        async with event_log.linear_snapshot(db):
            [(oldest,)] = await (await db.execute(_OLDEST, [name], prepare=False)).fetchall()
        owed, resent = OwedEvents(db, name), 0
        empty = Observation(until, until, dict.fromkeys(LANES, Lane(ready=0)))
        for vip in LANES if oldest else ():
            async for lost in losses.in_lane(owed, vip, [empty], event_log.Position(oldest, 0)):
                resent += await losses.resend(owed, lost, proven=False)
        await consumers.finish_repair(db, name, until)
        if resent:
            log.warning("Resending what may have missed a queue", consumer=name, events=resent)
    return True
