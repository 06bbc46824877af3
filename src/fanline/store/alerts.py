"""The writer of `alerts`: which alerts hold, and what the webhook's receiver has been told."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from psycopg.types.json import Json

from fanline.postgres.database import Connection

_UPDATE = """
    WITH found AS (
        SELECT * FROM json_to_recordset(%(found)s)
            AS found (name text, subject text, summary text, error text, wait_seconds int)
    ), passing AS (
        DELETE FROM fanline.alerts
        WHERE NOT fired AND (name, subject) NOT IN (SELECT name, subject FROM found)
    ), ended AS (
        UPDATE fanline.alerts SET ended_at = now()
        WHERE name <> ALL(%(unknown)s::text[]) AND fired AND ended_at IS NULL
          AND (name, subject) NOT IN (SELECT name, subject FROM found)
    )
    INSERT INTO fanline.alerts AS alert (name, subject, summary, error, fired)
    SELECT name, subject, summary, error,
           now() - coalesce(known.since, now()) >= wait_seconds * interval '1 second'
    FROM found
    LEFT JOIN (SELECT name, subject, since FROM fanline.alerts) known USING (name, subject)
    ON CONFLICT (name, subject) DO UPDATE
    SET summary = excluded.summary, error = excluded.error, ended_at = NULL,
        fired = alert.fired OR excluded.fired
"""
_TAKE_NEWS = """
    WITH over AS (DELETE FROM fanline.alerts WHERE ended_at IS NOT NULL RETURNING *), told AS (
        UPDATE fanline.alerts SET told_at = now()
        WHERE fired AND ended_at IS NULL AND name = ANY(%(names)s)
          AND (told_at IS NULL OR told_at < now() - interval '4 hours')
        RETURNING *)
    SELECT name, subject, summary, error, since, ended_at
    FROM (TABLE told UNION ALL TABLE over) news
    WHERE name = ANY(%(names)s) ORDER BY ended_at IS NOT NULL, name, subject
"""


@dataclass(frozen=True)
class Notice:
    name: str
    subject: str
    summary: str
    error: str
    since: datetime
    ended_at: datetime | None


async def update(
    db: Connection, found: Iterable[Mapping[str, object]], *, unknown: list[str]
) -> None:
    """Each condition fires once it has lasted for its wait. Others end, unless `unknown`."""
    await db.execute(_UPDATE, {"found": Json(list(found)), "unknown": unknown})


async def take_news(db: Connection, names: list[str]) -> list[Notice]:
    """What has begun or ended since the last call that was committed, and reminders."""
    return [Notice(*row) async for row in await db.execute(_TAKE_NEWS, {"names": names})]
