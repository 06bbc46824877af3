"""Keeps the jobs' definitions in PostgreSQL, so that an operator's command needs no job's code."""

from datetime import datetime

from fanline.database import Connection
from fanline.jobs_schedule import Schedule
from operations.scheduling.graph import Definition, Graph

# A changed schedule begins now: the ticks that it would have had were not missed.
_REGISTER = """
    INSERT INTO fanline.jobs AS known
        (name, consumer, schedule, tz, parents, catch_up, planned_until)
    VALUES (%s, %s, %s, %s, %s, %s, CASE WHEN %s THEN (fanline.job_clock()).now END)
    ON CONFLICT (name) DO UPDATE
    SET consumer = excluded.consumer, schedule = excluded.schedule, tz = excluded.tz,
        parents = excluded.parents, catch_up = excluded.catch_up, seen_at = now(),
        planned_until = CASE
            WHEN known.planned_until IS NULL THEN excluded.planned_until
            WHEN (known.schedule, known.tz) = (excluded.schedule, excluded.tz)
                THEN known.planned_until
            ELSE (fanline.job_clock()).now
        END
"""
_RENEW = "UPDATE fanline.jobs SET seen_at = now() WHERE name = %s"
_STORED = """
    SELECT name, consumer, schedule, tz, parents, catch_up,
           planned_until IS NOT NULL AND seen_at > now() - interval '5 minutes'
    FROM fanline.jobs ORDER BY name
"""


async def register(db: Connection, job: Definition, *, scheduled: bool) -> None:
    """A job's ticks count from when it is first `scheduled`."""
    when = [job.schedule.expression, job.schedule.tz]
    await db.execute(
        _REGISTER, [job.name, job.consumer, *when, list(job.parents), job.catch_up, scheduled]
    )


async def renew(db: Connection, graph: Graph) -> None:
    """Leaves the definitions alone, so that an old scheduler does not undo a new one's."""
    for name in graph:
        await db.execute(_RENEW, [name])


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
