"""The scheduler: it starts due runs, is the worker of housekeeping, and runs the monitor."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from fanline import Consumer
from fanline.dead_letters import catch_up
from fanline.errors import FanlineError
from fanline.jobs.graph import Graph, ancestors, job_graph
from fanline.jobs.names import Directory
from fanline.lifecycle import keep_running, repeat_with, task_group
from fanline.logs import log
from fanline.maintenance.alerts import run_alerts
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring import run_monitor
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.settings import Settings
from fanline.store import jobs
from fanline.topology.declare import declare_app
from fanline.worker.worker import run_worker

UPKEEP_SECONDS = 10
_STATEMENT_SECONDS = 60
_SHORTEST_PAUSE_SECONDS = 0.02
# Both on the jobs' clock.
_LONGEST_PAUSE_SECONDS = 10.0
_OVERDUE_PAUSE_SECONDS = 0.5

# A job that has moved is for the scheduler with that code. Once that is gone, it counts as unknown.
_STATE = """
    SELECT job.name, job.planned_until,
           consumer.retired_at IS NULL AND job.consumer = own.consumer, EXISTS (
        SELECT FROM fanline.job_runs run
        WHERE run.job = job.name AND status IN ('waiting', 'queued', 'running', 'retrying'))
    FROM fanline.jobs job LEFT JOIN fanline.consumers consumer ON consumer.name = job.consumer
    JOIN unnest(%s::text[], %s::text[]) own (name, consumer) ON own.name = job.name
    WHERE job.planned_until IS NOT NULL
      AND (job.consumer = own.consumer OR job.seen_at > now() - interval '3 minutes')
"""
_PLAN = "SELECT fanline.plan_job_tick(%s, %s, %s, %s, %s)"
_MAY_BE_DEAD = """
    SELECT FROM fanline.job_runs WHERE status IN ('running', 'retrying')
        OR status = 'queued' AND changed_at < now() - interval '10 seconds' LIMIT 1
"""


class Pass(NamedTuple):
    planned: list[tuple[str, datetime]]
    pause: float
    """Real seconds until another pass can find something to do."""


async def run_scheduler(
    settings: Settings, stop: asyncio.Event, consumers: Mapping[str, Consumer]
) -> None:
    """`consumers` include housekeeping. Returns once `stop` is set. Needs the main thread."""

    async def plan(db: Connection) -> float:
        async with database.deadline(settings, _STATEMENT_SECONDS):
            return max((await plan_due(db, graph)).pause, _SHORTEST_PAUSE_SECONDS)

    async def keep_up(db: Connection) -> None:
        """Apart from the planning, which must not wait for the broker."""
        async with database.deadline(settings, _STATEMENT_SECONDS):
            await jobs.renew(db, graph.values())
            await db.execute("SELECT fanline.mend_job_runs(%s, %s)", [[*consumers], [*graph]])
            await learn_of_deaths(settings, db)

    graph, connect = job_graph(consumers.values()), partial(database.connection, settings)
    await declare_owners(settings, consumers, {job.consumer for job in graph.values()})
    async with connect() as db:
        graph = await register_app(db, graph)
    log.info("Scheduling", jobs=len(graph))
    async with task_group() as tasks:
        tasks.create_task(repeat_with(connect, plan, _LONGEST_PAUSE_SECONDS, stop))
        tasks.create_task(repeat_with(connect, keep_up, UPKEEP_SECONDS, stop))
        # A worker exits if a server is away as it starts, but this process has started already.
        tasks.create_task(keep_running(lambda: run_housekeeping(settings, consumers, stop), stop))
        tasks.create_task(run_monitor(settings, stop))
        tasks.create_task(run_alerts(settings, stop))


async def run_housekeeping(
    settings: Settings, consumers: Mapping[str, Consumer], stop: asyncio.Event
) -> None:
    await run_worker(settings, {HOUSEKEEPING: consumers[HOUSEKEEPING]}, HOUSEKEEPING, stop)


async def declare_owners(settings: Settings, app: Mapping[str, Consumer], owners: set[str]) -> None:
    """An event for a consumer that nobody has declared yet would become a dead letter."""
    if HOUSEKEEPING in owners:
        await declare_app(settings, [app[HOUSEKEEPING]], only=HOUSEKEEPING)
    if owners - {HOUSEKEEPING}:
        # All of the app, or the owners would get the only copy of other events.
        users = [consumer for name, consumer in app.items() if name != HOUSEKEEPING]
        await declare_app(settings, users, revive=False)


async def register_app(db: Connection, graph: Graph) -> Graph:
    """Returns the graph under its stored names. It begins again if another app takes one first."""
    named = Directory(graph, await jobs.definitions(db)).own
    for job in named.values():
        if not await jobs.register(db, job):
            return await register_app(db, graph)
    return named


async def plan_due(db: Connection, graph: Graph) -> Pass:
    """Gives each job that is due, and has no unfinished run, its next run.

    Any number of callers may race: a job's mark moves only from where the caller saw it.
    """
    [(now, speed)] = await fetch(db, "SELECT * FROM fanline.job_clock()")
    owners = [job.consumer for job in graph.values()]
    rows = await fetch(db, _STATE, [list(graph), owners])
    marks = {name: planned_until for name, planned_until, *_ in rows}
    if any([await jobs.register(db, job) for job in graph.values() if job.name not in marks]):
        return await plan_due(db, graph)
    busy = {name: is_busy for name, _, is_ours, is_busy in rows if is_ours}

    planned, pause = [], _LONGEST_PAUSE_SECONDS
    # Children first, so that an older tick that one of them needs runs before its parent's latest.
    for job in (graph[name] for name in reversed(graph) if name in busy):
        first = job.schedule.after(marks[job.name])
        if first <= now and not busy[job.name]:
            tick = first if job.catch_up else job.schedule.latest(first, now)
            above = ancestors(graph, job.name) & marks.keys()
            needed = [name for name in above if _may_miss(graph[name], marks[name], tick)]
            if await fetch_value(db, _PLAN, [job.name, marks[job.name], first, tick, needed]):
                planned.append((job.name, tick.astimezone(UTC)))
                log.info("A job is due", job=job.name, tick=tick.astimezone(UTC).isoformat())
            first = job.schedule.after(tick)
        due_in = (first - now).total_seconds()
        pause = min(pause, due_in if due_in > 0 else _OVERDUE_PAUSE_SECONDS)
    return Pass(planned, pause / speed)


def _may_miss(job: jobs.Definition, planned_until: datetime, tick: datetime) -> bool:
    """A job that catches up comes to the tick by itself, and in order."""
    return not (job.catch_up and planned_until < tick and job.schedule.has(tick))


async def learn_of_deaths(settings: Settings, db: Connection) -> None:
    """A run learns of its death from its dead letter, so this archives if one may have died."""
    if (await db.execute(_MAY_BE_DEAD)).rowcount:
        try:
            await catch_up(settings, db)
        except FanlineError as error:
            log.warning("Cannot tell whether a run has died", error=str(error))
