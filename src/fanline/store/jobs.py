"""The tables `jobs` and `job_runs`. A run's changes of state are the functions of `jobs.sql`.

The definitions are stored so that an operator's command needs no job's code.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fanline.jobs.schedule import Schedule
from fanline.postgres.database import Connection
from fanline.store.expiry import old_rows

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
_REGISTER_UNSCHEDULED = """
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
_DEFINITIONS = "SELECT name, consumer, schedule, tz, parents, catch_up FROM fanline.jobs ORDER BY 1"
_RUNS = """
    SELECT split_part(job, ':', -1), tick, status, consumer, attempts, step, manual, missed_since,
           event_id, checkpoint, error, created_at, started_at, finished_at, job
    FROM fanline.job_runs WHERE job = %(job)s AND tick = coalesce(%(tick)s, tick)
    ORDER BY tick DESC LIMIT %(limit)s
"""

# `attempts` fences off a call that was given up on and is still running.
SAVE_CHECKPOINT = """
    UPDATE fanline.job_runs SET checkpoint = %s::json, changed_at = now()
    WHERE event_id = %s AND attempts = %s
"""
NOTE_FAILURE = """
    UPDATE fanline.job_runs SET status = 'retrying', error = %s, changed_at = now()
    WHERE event_id = %s AND attempts = %s AND status = 'running'
"""

# A job goes once it has left every scheduler's app.
expire = old_rows(
    "jobs",
    """seen_at < least(%(cutoff)s, now() - interval '14 days') AND NOT EXISTS (
        SELECT FROM fanline.job_runs
        WHERE job = name AND status NOT IN ('succeeded', 'discarded', 'skipped'))""",
)
# A run stays while the scheduler may yet come to its tick, while a child may need it, and while
# the inbox would take a new run of its tick for a duplicate. A job's latest run stays too.
expire_runs = old_rows(
    "job_runs",
    """status IN ('succeeded', 'discarded', 'skipped') AND finished_at < %(cutoff)s
    AND NOT EXISTS (
        SELECT FROM fanline.jobs
        WHERE name = job AND tick >= (SELECT max(tick) FROM fanline.job_runs WHERE job = name)
           OR (name = job OR job = ANY(jobs.parents)) AND tick > planned_until OFFSET 0)
    AND NOT EXISTS (
        SELECT FROM fanline.job_runs child
        WHERE tick = job_runs.tick AND status IN ('waiting', 'held')
          AND job_runs.job = ANY(parents) OFFSET 0)
    AND NOT EXISTS (
        SELECT FROM fanline.inbox WHERE consumer = job_runs.consumer
          AND event_id IN (job_runs.event_id, fanline.job_event_id(job, tick, 0)) OFFSET 0)""",
)


@dataclass(frozen=True)
class Definition:
    """All that scheduling needs to know of a job: none of its code."""

    name: str
    """Unique: `own_name`, with a prefix that ends in a colon if another job has that too."""
    consumer: str
    schedule: Schedule
    parents: tuple[str, ...]
    catch_up: bool
    absent_from: tuple[str, ...] = ()
    """Its app's consumers that have no job of its name. If one of them had it, it has moved."""

    @property
    def own_name(self) -> str:
        return self.name.rpartition(":")[2]

    @property
    def full_name(self) -> str:
        return f"{self.consumer}:{self.own_name}"


@dataclass(frozen=True)
class Run:
    job: str
    tick: datetime
    status: str
    consumer: str
    attempts: int
    step: int
    manual: bool
    missed_since: datetime | None
    event_id: str | None
    checkpoint: Any
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    stored_name: str
    """Its job's name in the tables and the metrics."""
    result: Any = None
    """The last checkpoint of a run that succeeded. `jobs/explaining.py` sets this and the next."""
    why: str | None = None
    """What it waits for."""

    @property
    def under_way(self) -> bool:
        """False once nothing but a person can change it."""
        return self.status in ("waiting", "queued", "running", "retrying")


async def register(db: Connection, job: Definition, *, scheduled: bool = True) -> bool:
    """False if another app has just taken its name. Its ticks count from when it is `scheduled`."""
    when, statement = job.schedule, _REGISTER if scheduled else _REGISTER_UNSCHEDULED
    row = [job.name, job.consumer, when.expression, when.tz, list(job.parents), job.catch_up]
    return bool((await db.execute(statement, [*row, list(job.absent_from)])).rowcount)


async def renew(db: Connection, jobs: Collection[Definition]) -> None:
    """Leaves the definitions alone, so that an old scheduler does not undo a new one's."""
    await db.execute(_RENEW, [[job.name for job in jobs], [job.consumer for job in jobs]])


async def definitions(db: Connection) -> list[Definition]:
    return [
        Definition(name, consumer, Schedule.parse(cron, tz), tuple(parents), catch_up)
        async for name, consumer, cron, tz, parents, catch_up in await db.execute(_DEFINITIONS)
    ]


async def runs(db: Connection, job: str, *, limit: int, tick: datetime | None = None) -> list[Run]:
    """Newest first. `job` is a stored name."""
    cursor = await db.execute(_RUNS, {"job": job, "tick": tick, "limit": limit}, prepare=False)
    return [Run(*map(_in_utc, row)) async for row in cursor]


def _in_utc(value: Any) -> Any:
    return value.astimezone(UTC) if isinstance(value, datetime) else value
