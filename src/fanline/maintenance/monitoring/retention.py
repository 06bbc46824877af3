"""Which consumers keep rows past the retention, because they may still get those events."""

from dataclasses import dataclass
from datetime import datetime

from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.postgres.database import Connection
from fanline.store.expiry import retention_period

# It reads a few rows where the oldest would be: at the start of the log, at each watermark, and at
# the start of the inbox's index, since ids are in the order of time unless the app chooses them.
_OLDEST_KEPT = """
    WITH marks AS (SELECT * FROM fanline.watermarks WHERE consumer = %(name)s), kept AS (
        SELECT log.published_at AS at, EXISTS (
                   SELECT FROM fanline.dead_letters WHERE consumer = %(name)s
                   AND event_id = log.event_id AND (state = 'open') IS TRUE OFFSET 0) AS dead
        FROM (SELECT published_at, id FROM marks UNION SELECT '-infinity', 0) start, LATERAL (
            SELECT published_at, event_id, event_type, target, vip FROM fanline.event_log
            WHERE (published_at, id) > (start.published_at, start.id)
              AND published_at < now() - %(retention)s
            ORDER BY published_at, id LIMIT 500) log
        JOIN fanline.subscriptions wanted
          ON wanted.consumer = %(name)s AND wanted.event_type = log.event_type
        WHERE coalesce(log.target = %(name)s, log.published_at >= wanted.since) AND (
            log.published_at >= (SELECT passed_at FROM marks WHERE vip = log.vip) OR NOT EXISTS (
                SELECT FROM fanline.inbox
                WHERE consumer = %(name)s AND event_id = log.event_id OFFSET 0))
        UNION ALL
        SELECT done_at, false FROM (
            SELECT done_at FROM fanline.inbox WHERE consumer = %(name)s ORDER BY event_id LIMIT 500
        ) inbox
        WHERE done_at < now() - %(retention)s
          AND (SELECT min(passed_at) < now() - interval '1 day' FROM marks)
          AND done_at >= (SELECT min(passed_at) FROM marks) - %(retention)s
    )
    SELECT at, dead FROM kept ORDER BY at LIMIT 1
"""


@dataclass(frozen=True)
class HoldingBack:
    consumer: str
    since: datetime
    """The time of the oldest row that stays for its sake."""
    why: str


async def holding_back(db: Connection) -> list[HoldingBack]:
    retention, found = retention_period(), []
    for consumer in await list_consumers(db):
        where = {"name": consumer.name, "retention": retention}
        async for since, dead in await db.execute(_OLDEST_KEPT, where, prepare=False):
            found.append(HoldingBack(consumer.name, since, _why(consumer, dead=dead)))
    return found


def _why(consumer: ConsumerState, *, dead: bool) -> str:
    if dead:
        return "it has open dead letters"
    if consumer.state != "active":
        return f"it is {consumer.state}"
    return "it is behind" if consumer.workers else "no worker runs"
