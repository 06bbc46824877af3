"""Reads the runs, and says which of them may go."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fanline.jobs.scheduling import definitions
from fanline.jobs.scheduling.graph import Graph
from fanline.jobs.scheduling.names import Directory
from fanline.postgres.database import Connection

_UNDER_WAY = ("waiting", "queued", "running", "retrying")
_RUNS = """
    SELECT split_part(job, ':', -1), tick, status, consumer, attempts, step, manual, missed_since,
           event_id, checkpoint, error, created_at, started_at, finished_at, job
    FROM fanline.job_runs WHERE job = %(job)s AND tick = coalesce(%(tick)s, tick)
    ORDER BY tick DESC LIMIT %(limit)s
"""

# Jobs that have left every scheduler's app.
EXPIRE_JOBS = """
    DELETE FROM fanline.jobs WHERE name = ANY(ARRAY(
        SELECT name FROM fanline.jobs
        WHERE seen_at < least(%(cutoff)s, now() - interval '14 days') AND NOT EXISTS (
            SELECT FROM fanline.job_runs
            WHERE job = name AND status NOT IN ('succeeded', 'discarded', 'skipped'))
        LIMIT %(rows)s))
"""
# A run stays while the scheduler may yet come to its tick, while a child may need it, and while
# the inbox would take a new run of its tick for a duplicate. A job's latest run stays too.
EXPIRE_RUNS = """
    DELETE FROM fanline.job_runs WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.job_runs run
        WHERE status IN ('succeeded', 'discarded', 'skipped') AND finished_at < %(cutoff)s
          AND NOT EXISTS (
              SELECT FROM fanline.jobs
              WHERE name = run.job
                    AND run.tick >= (SELECT max(tick) FROM fanline.job_runs WHERE job = name)
                 OR (name = run.job OR run.job = ANY(parents)) AND run.tick > planned_until
              OFFSET 0)
          AND NOT EXISTS (
              SELECT FROM fanline.job_runs
              WHERE tick = run.tick AND status IN ('waiting', 'held') AND run.job = ANY(parents)
              OFFSET 0)
          AND NOT EXISTS (
              SELECT FROM fanline.inbox
              WHERE consumer = run.consumer
                AND event_id IN (run.event_id, fanline.job_event_id(run.job, run.tick, 0))
              OFFSET 0)
        LIMIT %(rows)s FOR UPDATE SKIP LOCKED))
"""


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

    @property
    def under_way(self) -> bool:
        """False once nothing but a person can change it."""
        return self.status in _UNDER_WAY


@dataclass(frozen=True)
class JobSummary:
    name: str
    """CONSUMER:NAME if the name alone would not say which job it is."""
    consumer: str
    schedule: str
    tz: str
    after: tuple[str, ...]
    catch_up: bool
    scheduled: bool
    """Whether a scheduler has had the job in the last minutes."""
    next_tick: datetime | None
    """None for a job that neither this app nor any scheduler has."""
    runs: list[Run]


async def runs(db: Connection, job: str, *, limit: int, tick: datetime | None = None) -> list[Run]:
    """Newest first. `job` is a stored name."""
    cursor = await db.execute(_RUNS, {"job": job, "tick": tick, "limit": limit}, prepare=False)
    return [Run(*map(_in_utc, row)) for row in await cursor.fetchall()]


async def summaries(db: Connection, graph: Graph, *, recent: int) -> list[JobSummary]:
    """The jobs of `graph`, which may be empty, and all that the database knows."""
    now, _ = await definitions.clock(db)
    stored = await definitions.stored(db)
    scheduled = {job.name for job, is_scheduled in stored if is_scheduled}
    known = Directory(graph, [job for job, _ in stored])
    return [
        JobSummary(
            known.shortest(name),
            job.consumer,
            job.schedule.expression,
            job.schedule.tz,
            tuple(map(known.shortest, job.parents)),
            job.catch_up,
            name in scheduled,
            job.schedule.after(now) if name in known.own or name in scheduled else None,
            await runs(db, name, limit=recent),
        )
        for name, job in sorted(known.jobs.items(), key=lambda item: item[1].own_name)
    ]


def _in_utc(value: Any) -> Any:
    return value.astimezone(UTC) if isinstance(value, datetime) else value
