"""Keeps the jobs' definitions in PostgreSQL, so that an operator's command needs no job's code."""

from datetime import datetime

from fanline.jobs.schedule import Schedule
from fanline.jobs.scheduling.graph import Definition, Graph
from fanline.jobs.scheduling.names import Directory
from fanline.postgres.database import Connection

# A changed schedule begins now: the ticks that it would have had were not missed. A job of another
# app's consumer is never taken over.
_REGISTER = """
    INSERT INTO fanline.jobs AS known
        (name, consumer, schedule, tz, parents, catch_up, planned_until)
    VALUES (%s, %s, %s, %s, %s, %s, (fanline.job_clock()).now)
    ON CONFLICT (name) DO UPDATE
    SET consumer = excluded.consumer, schedule = excluded.schedule, tz = excluded.tz,
        parents = excluded.parents, catch_up = excluded.catch_up, seen_at = now(),
        planned_until = CASE WHEN (known.schedule, known.tz) = (excluded.schedule, excluded.tz)
                             THEN coalesce(known.planned_until, excluded.planned_until)
                             ELSE excluded.planned_until END
    WHERE known.consumer = excluded.consumer OR known.consumer = ANY(%s)
"""
_INTRODUCE = """
    INSERT INTO fanline.jobs AS known (name, consumer, schedule, tz, parents, catch_up)
    VALUES (%s, %s, %s, %s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET consumer = excluded.consumer, parents = excluded.parents
    WHERE known.consumer = excluded.consumer OR known.consumer = ANY(%s)
"""
_RENEW = """
    UPDATE fanline.jobs SET seen_at = now() WHERE name = ANY(ARRAY(
        SELECT name FROM fanline.jobs
        WHERE (name, consumer) IN (SELECT * FROM unnest(%s::text[], %s::text[]))
          AND seen_at < now() - interval '1 minute' FOR UPDATE SKIP LOCKED))
"""
_STORED = """
    SELECT name, consumer, schedule, tz, parents, catch_up,
           planned_until IS NOT NULL AND seen_at > now() - interval '5 minutes'
    FROM fanline.jobs ORDER BY name
"""


async def register_app(db: Connection, graph: Graph) -> Graph:
    """Returns the graph under its stored names."""
    while True:
        named = (await directory(db, graph)).own
        for job in named.values():
            if not await register(db, job):
                break
        else:
            return named


async def register(db: Connection, job: Definition) -> bool:
    """Its ticks count from the first time. False if another app has just taken its stored name."""
    return bool((await db.execute(_REGISTER, _row(job))).rowcount)


async def introduce(db: Connection, job: Definition) -> bool:
    """Like `register`, but stores only what a run needs, and starts no schedule."""
    return bool((await db.execute(_INTRODUCE, _row(job))).rowcount)


async def renew(db: Connection, graph: Graph) -> None:
    """Leaves the definitions alone, so that an old scheduler does not undo a new one's."""
    await db.execute(_RENEW, [list(graph), [job.consumer for job in graph.values()]])


async def directory(db: Connection, graph: Graph) -> Directory:
    return Directory(graph, [job for job, _ in await stored(db)])


async def stored(db: Connection) -> list[tuple[Definition, bool]]:
    """Each job, and whether a scheduler has had it in the last minutes."""
    rows = await (await db.execute(_STORED)).fetchall()
    return [
        (Definition(name, consumer, Schedule.parse(cron, tz), tuple(parents), catch_up), scheduled)
        for name, consumer, cron, tz, parents, catch_up, scheduled in rows
    ]


async def clock(db: Connection) -> tuple[datetime, float]:
    """The time, and how many of its seconds pass in a real one."""
    [(now, speed)] = await (await db.execute("SELECT * FROM fanline.job_clock()")).fetchall()
    return now, speed


def _row(job: Definition) -> list[object]:
    when = job.schedule
    columns = [job.name, job.consumer, when.expression, when.tz, list(job.parents), job.catch_up]
    return [*columns, list(job.absent_from)]
