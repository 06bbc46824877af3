"""Remembers in PostgreSQL which alerts hold, and what the receiver has been told."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from psycopg.rows import class_row

from fanline.maintenance.alerts.rules import RULES, Finding
from fanline.postgres.database import Connection

REMIND_SECONDS = 4 * 3600

_UPDATE = """
    WITH found AS (
        SELECT * FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[], %s::int[])
            AS found (name, subject, summary, error, wait)
    ), passing AS (
        DELETE FROM fanline.alerts
        WHERE NOT fired AND (name, subject) NOT IN (SELECT name, subject FROM found)
    ), ended AS (
        UPDATE fanline.alerts SET ended_at = now()
        WHERE fired AND ended_at IS NULL
          AND (name, subject) NOT IN (SELECT name, subject FROM found)
    )
    INSERT INTO fanline.alerts AS alert (name, subject, summary, error, fired)
    SELECT name, subject, summary, error,
           now() - coalesce(known.since, now()) >= wait * interval '1 second'
    FROM found
    LEFT JOIN (SELECT name, subject, since FROM fanline.alerts) known USING (name, subject)
    ON CONFLICT (name, subject) DO UPDATE
    SET summary = excluded.summary, error = excluded.error, ended_at = NULL,
        fired = alert.fired OR excluded.fired
"""
_UNTOLD = """
    fired AND name = ANY(%(names)s)
    AND (told_at IS NULL OR ended_at IS NOT NULL OR told_at < %(now)s - %(remind)s * interval '1 s')
"""
_NEWS = f"""
    SELECT name, subject, summary, error, since, ended_at FROM fanline.alerts WHERE {_UNTOLD}
    ORDER BY ended_at IS NOT NULL, name, subject
"""
_TOLD = f"""
    WITH over AS (DELETE FROM fanline.alerts WHERE ended_at IS NOT NULL)
    UPDATE fanline.alerts SET told_at = now() WHERE ended_at IS NULL AND {_UNTOLD}
"""


@dataclass(frozen=True)
class Notice:
    name: str
    subject: str
    summary: str
    error: str
    since: datetime
    ended_at: datetime | None


async def update(db: Connection, findings: Sequence[Finding]) -> None:
    columns = [
        [each.rule.name for each in findings],
        [each.subject for each in findings],
        [each.summary for each in findings],
        [each.error for each in findings],
        [each.rule.wait_seconds for each in findings],
    ]
    await db.execute(_UPDATE, columns)


async def news(db: Connection, now: datetime) -> list[Notice]:
    """What has begun or ended since the receiver last took a message, and reminders."""
    cursor = await db.cursor(row_factory=class_row(Notice)).execute(_NEWS, _as_of(now))
    return await cursor.fetchall()


async def mark_told(db: Connection, now: datetime) -> None:
    """For the `news` of the same `now`."""
    await db.execute(_TOLD, _as_of(now))


def _as_of(now: datetime) -> dict[str, object]:
    return {"names": list(RULES), "now": now, "remind": REMIND_SECONDS}
