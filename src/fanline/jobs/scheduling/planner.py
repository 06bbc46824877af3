"""One pass of the scheduler: it gives each job that is due, and free, its next run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fanline.jobs.scheduling import definitions
from fanline.jobs.scheduling.graph import Definition, Graph, ancestors
from fanline.postgres.database import Connection, hint_relay

# A job that has moved is for the scheduler with that code. Once that is gone, it counts as unknown.
_STATE = """
    SELECT job.name, job.planned_until,
           consumer.retired_at IS NOT NULL OR job.consumer <> own.consumer, EXISTS (
        SELECT FROM fanline.job_runs run
        WHERE run.job = job.name AND status IN ('waiting', 'queued', 'running', 'retrying'))
    FROM fanline.jobs job LEFT JOIN fanline.consumers consumer ON consumer.name = job.consumer
    JOIN unnest(%s::text[], %s::text[]) own (name, consumer) ON own.name = job.name
    WHERE job.planned_until IS NOT NULL
      AND (job.consumer = own.consumer OR job.seen_at > now() - interval '3 minutes')
"""
_PLAN = "SELECT fanline.plan_job_tick(%s, %s, %s, %s, %s)"
_MEND_STRANDED = "SELECT fanline.mend_stranded_job_runs(%s, %s)"
# Both on the jobs' clock.
_LONGEST_PAUSE_SECONDS = 10.0
_OVERDUE_PAUSE_SECONDS = 0.5


@dataclass
class Pass:
    planned: list[tuple[str, datetime]] = field(default_factory=list)
    overdue: list[str] = field(default_factory=list)
    """Jobs that are due, but have an unfinished run."""
    pause: float = _LONGEST_PAUSE_SECONDS
    """Real seconds until another pass can find something to do."""


async def mend_runs(db: Connection, graph: Graph, consumers: Iterable[str]) -> None:
    """Records what no handler and no dead letter reports. `consumers` are those of the app."""
    await db.execute(_MEND_STRANDED, [list(consumers), list(graph)])
    await db.execute("SELECT fanline.mend_job_runs()")


async def plan_due(db: Connection, graph: Graph) -> Pass:
    """Any number of callers may race: a job's mark moves only from where the caller saw it."""
    now, speed = await definitions.clock(db)
    owners = [job.consumer for job in graph.values()]
    rows = await (await db.execute(_STATE, [list(graph), owners])).fetchall()
    marks = {name: planned_until for name, planned_until, *_ in rows}
    gone = {name for name, _, is_gone, _ in rows if is_gone}
    busy = {name for name, *_, is_busy in rows if is_busy}
    unknown = [job for job in graph.values() if job.name not in marks]
    if any([await definitions.register(db, job) for job in unknown]):
        return await plan_due(db, graph)
    gone |= graph.keys() - marks.keys()

    done = Pass()
    # Children first, so that an older tick that one of them needs runs before its parent's latest.
    for job in reversed(graph.values()):
        if job.name in gone:
            continue
        first = job.schedule.after(marks[job.name])
        if first <= now and job.name in busy:
            done.overdue.append(job.name)
        elif first <= now:
            tick = first if job.catch_up else job.schedule.latest(first, now)
            above = ancestors(graph, job.name) & marks.keys()
            needed = [name for name in above if _may_miss(graph[name], marks[name], tick)]
            cursor = await db.execute(_PLAN, [job.name, marks[job.name], first, tick, needed])
            if await cursor.fetchone() == (True,):
                done.planned.append((job.name, tick.astimezone(UTC)))
            first = job.schedule.after(tick)
        due_in = (first - now).total_seconds()
        done.pause = min(done.pause, due_in if due_in > 0 else _OVERDUE_PAUSE_SECONDS)
    if done.planned:
        await hint_relay(db)
    done.pause /= speed
    return done


def _may_miss(job: Definition, planned_until: datetime, tick: datetime) -> bool:
    """A job that catches up comes to the tick by itself, and in order."""
    return not (job.catch_up and planned_until < tick and job.schedule.has(tick))
