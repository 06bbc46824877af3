"""Reads how far the pipeline has come."""

from dataclasses import dataclass

from psycopg.rows import class_row

from fanline.postgres.database import Connection

_PROGRESS = """
    SELECT published, counted_posts, counted_pushes,
           -- A large audience's chunks have inbox rows too. One that waits holds its post back.
           greatest(0, (SELECT count(*) FROM fanline.inbox WHERE consumer = 'timeline') - chunks
               - (SELECT count(*) FROM fanline.outbox WHERE event_type = 'timeline.chunk'))
               AS fanned_out,
           duplicates, retries,
           (SELECT count(*) FROM fanline.dead_letters) AS dead,
           (SELECT count(*) FROM fanline.dead_letters JOIN fanline.inbox USING (consumer, event_id))
               AS revived
    FROM (SELECT count(*) FILTER (WHERE event_type = 'post.created' AND target IS NULL)
                     AS published,
                 count(*) FILTER (WHERE event_type = 'timeline.chunk') AS chunks
          FROM fanline.event_log) log,
         (SELECT coalesce(sum(posts), 0)::bigint AS counted_posts,
                 coalesce(sum(pushes), 0)::bigint AS counted_pushes
          FROM fanline.hourly_totals) analytics,
         (SELECT coalesce(sum(count) FILTER (WHERE outcome = 'duplicate'), 0)::bigint AS duplicates,
                 coalesce(sum(count) FILTER (WHERE outcome = 'retried'), 0)::bigint AS retries
          FROM fanline.outcome_counts) outcomes
"""
_UNFINISHED = """
    SELECT (SELECT count(*) FROM fanline.outbox)
           + (SELECT count(*) FROM fanline.consumers, fanline.outstanding(name))
"""
# The inbox row commits with the timeline's rows, and is there for a celebrity's post too.
_SECONDS_TO_TIMELINE = """
    SELECT date_part('epoch', clock_timestamp() - %s::timestamptz) FROM fanline.inbox
    WHERE consumer = 'timeline' AND event_id = %s
"""


@dataclass(frozen=True)
class Progress:
    published: int
    fanned_out: int
    counted_posts: int
    counted_pushes: int
    duplicates: int
    """Deliveries that a consumer skipped."""
    retries: int
    dead: int
    revived: int
    """Dead letters whose event has been handled since."""


async def read_progress(db: Connection) -> Progress:
    cursor = db.cursor(row_factory=class_row(Progress))
    [progress] = await (await cursor.execute(_PROGRESS, prepare=False)).fetchall()
    return progress


async def unfinished(db: Connection) -> int:
    """Events that wait in the outbox or for a consumer."""
    [(events,)] = await (await db.execute(_UNFINISHED, prepare=False)).fetchall()
    return int(events)


async def seconds_to_timeline(db: Connection, written_at: str, event_id: str) -> float | None:
    """The post's age by PostgreSQL's clock, or None while it is not in the timelines."""
    row = await (await db.execute(_SECONDS_TO_TIMELINE, [written_at, event_id])).fetchone()
    return row[0] if row else None
