"""What an operator does with jobs: list them, ask for a run, and wait for its result."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from fanline import Consumer
from fanline.dead_letters import ReplayOptions, Selection, replay
from fanline.dead_letters.archiver import archive_quietly
from fanline.errors import FanlineError, UsageError
from fanline.jobs.explaining import Advice, advice_for, explained_runs, obstacle, run_command
from fanline.jobs.graph import Graph
from fanline.jobs.names import Directory
from fanline.jobs.scheduler import learn_of_deaths, run_housekeeping
from fanline.lifecycle import in_background, repeat_with, task_group, wait_any
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring import find_consumer
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value
from fanline.settings import Settings
from fanline.store import jobs
from fanline.store.jobs import Definition, Run

_POLL_SECONDS = 0.2
PATIENCE_SECONDS = 5

_SCHEDULED = """
    SELECT (fanline.job_clock()).now, ARRAY(SELECT name FROM fanline.jobs
        WHERE planned_until IS NOT NULL AND seen_at > now() - interval '5 minutes')
"""
_IS_ACTIVE = "SELECT FROM fanline.consumers WHERE name = %s AND retired_at IS NULL"


@dataclass(frozen=True)
class Summary:
    name: str
    consumer: str
    schedule: str
    tz: str
    after: list[str]
    catch_up: bool
    scheduled: bool
    next_tick: datetime | None
    runs: list[Run]
    advice: Advice | None


def parse_tick(text: str) -> datetime:
    """Without an offset it is in UTC, as ticks are shown."""
    try:
        tick = datetime.fromisoformat(text.strip())
        tick = tick.astimezone(UTC) if tick.tzinfo else tick.replace(tzinfo=UTC)
        if not 1970 <= tick.year <= 9000:
            raise ValueError
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text!r:.80} is no tick. Give a time from 1970 on, such as 2030-01-31T02:00:00Z."
        ) from None
    return tick.replace(microsecond=0)


async def find_job(db: Connection, graph: Graph, name: str) -> Definition:
    """In `graph`, or else among those that the database knows."""
    return Directory(graph, await jobs.definitions(db)).find(name)


async def summaries(db: Connection, graph: Graph, *, recent: int) -> list[Summary]:
    """The jobs of `graph`, which may be empty, and all that the database knows."""
    [(now, scheduled)] = await fetch(db, _SCHEDULED)
    known = Directory(graph, await jobs.definitions(db))
    return [
        Summary(
            name=known.shortest(name),
            consumer=job.consumer,
            schedule=job.schedule.expression,
            tz=job.schedule.tz,
            after=list(map(known.shortest, job.parents)),
            catch_up=job.catch_up,
            scheduled=name in scheduled,
            next_tick=job.schedule.after(now) if name in (*known.own, *scheduled) else None,
            runs=await explained_runs(db, name, limit=recent),
            advice=await advice_for(db, job),
        )
        for name, job in sorted(known.jobs.items(), key=lambda item: item[1].own_name)
    ]


async def request_run(
    settings: Settings, db: Connection, job: Definition, tick: datetime | None, *, actor: str
) -> Run:
    """Without a tick, the run is new and has no parents. `actor` replays a tick's failed run."""
    await learn_of_deaths(settings, db)
    if not (await db.execute(_IS_ACTIVE, [job.consumer])).rowcount:
        raise UsageError(
            f"The job's consumer {job.consumer} is retired. `fanline topology declare` brings it "
            "back."
        )
    if tick and not await jobs.runs(db, job.name, tick=tick, limit=1):
        for parent in job.parents:
            if not await jobs.runs(db, parent, tick=tick, limit=1):
                said = Directory({}, await jobs.definitions(db)).shortest(parent)
                raise UsageError(
                    f"{job.own_name} runs after {said}, which has no run of that tick. First run "
                    f"`{run_command(said, tick)}`, or leave out "
                    f"--tick to run {job.own_name} alone."
                )
    if not await jobs.register(db, job, scheduled=False):
        raise FanlineError(f"Another app has just stored a job {job.own_name}. Ask again.")
    tick = await fetch_value(db, "SELECT fanline.request_job_run(%s, %s)", [job.name, tick])
    [run] = await jobs.runs(db, job.name, tick=tick, limit=1)
    if run.status == "failed" and run.event_id:
        letter = Selection(event_ids=(run.event_id,), consumer=run.consumer)
        await replay(settings, letter, ReplayOptions(wait=False), actor=actor)
        [run] = await jobs.runs(db, job.name, tick=tick, limit=1)
    return run


async def wait_for(
    settings: Settings,
    consumers: Mapping[str, Consumer],
    run: Run,
    timeout: float | None,
    report: Callable[[str], None],
) -> Run:
    """Returns the run once it has a result, or as it is at the timeout. Needs the main thread.

    It stands in for the archiver, and for the scheduler as housekeeping's worker.
    """
    if not run.under_way:
        return run
    ended, reported, changed = asyncio.Event(), "", time.monotonic()

    async def poll(db: Connection) -> None:
        nonlocal run, reported, changed
        before, [run] = run, await jobs.runs(db, run.stored_name, tick=run.tick, limit=1)
        if run != before:
            changed = time.monotonic()
        if not run.under_way:
            ended.set()
        elif (state := await _describe(db, run, time.monotonic() - changed)) != reported:
            report(reported := state)

    connect = partial(database.connection, settings)
    async with connect() as db:
        unattended = not (await find_consumer(db, run.consumer, retired=True)).workers
    polling = repeat_with(connect, poll, _POLL_SECONDS, ended)
    async with in_background(archive_quietly(settings), polling), task_group() as tasks:
        if run.consumer == HOUSEKEEPING and unattended:
            tasks.create_task(run_housekeeping(settings, consumers, ended))
        await wait_any(ended, timeout=timeout)
        ended.set()
    return run


async def _describe(db: Connection, run: Run, unchanged_seconds: float) -> str:
    state = f"{run.job} is {run.status}"
    if run.status == "waiting":
        return f"{state} for a parent or an earlier run."
    is_late = unchanged_seconds > PATIENCE_SECONDS and run.status != "running"
    if is_late and (why := await obstacle(db, run)):
        return f"{state}. {why}"
    if run.status == "retrying":
        return f"{state}: {run.error}"
    return f"{run.job} is at step {run.step + 1}." if run.step else f"{state}."
