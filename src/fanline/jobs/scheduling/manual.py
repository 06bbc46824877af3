"""Runs that a person or another scheduler asks for, and waiting for their result."""

import asyncio
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from fanline import Consumer
from fanline.dead_letters import ReplayOptions, Selection, replay
from fanline.dead_letters.archiver import archive_quietly
from fanline.errors import FanlineError, UsageError
from fanline.jobs.scheduling import definitions, history
from fanline.jobs.scheduling.deaths import learn_of_deaths
from fanline.jobs.scheduling.graph import Definition, Graph
from fanline.jobs.scheduling.history import Run
from fanline.jobs.scheduling.scheduler import run_housekeeping
from fanline.lifecycle import in_background, keep_running, task_group
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring import find_consumer
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.settings import Settings

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 5

_IS_ACTIVE = "SELECT FROM fanline.consumers WHERE name = %s AND retired_at IS NULL"
_IS_UNSENT = "SELECT FROM fanline.outbox WHERE vip AND event_id = %s LIMIT 1"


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
    return (await definitions.directory(db, graph)).find(name)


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
    if tick and not await history.runs(db, job.name, tick=tick, limit=1):
        for parent in job.parents:
            if not await history.runs(db, parent, tick=tick, limit=1):
                said = (await definitions.directory(db, {})).shortest(parent)
                raise UsageError(
                    f"{job.own_name} runs after {said}, which has no run of that tick. First run "
                    f"`fanline jobs run {said} --tick {tick:%Y-%m-%dT%H:%M:%SZ}`, or leave out "
                    f"--tick to run {job.own_name} alone."
                )
    if not await definitions.introduce(db, job):
        raise FanlineError(f"Another app has just stored a job {job.own_name}. Ask again.")
    cursor = await db.execute("SELECT fanline.request_job_run(%s, %s)", [job.name, tick])
    [(tick,)] = await cursor.fetchall()
    await database.hint_relay(db)
    [run] = await history.runs(db, job.name, tick=tick, limit=1)
    if run.status == "failed" and run.event_id:
        letter = Selection(event_ids=(run.event_id,), consumer=run.consumer)
        await replay(settings, letter, ReplayOptions(wait=False), actor=actor)
        [run] = await history.runs(db, job.name, tick=tick, limit=1)
    return run


async def wait_for(
    settings: Settings,
    app: Mapping[str, Consumer],
    run: Run,
    timeout: float | None,
    report: Callable[[str], None],
) -> Run:
    """Returns the run once it has a result, or as it is at the timeout. Needs the main thread.

    It stands in for the archiver, and for the scheduler as housekeeping's worker.
    """
    if not run.under_way:
        return run
    watch, ended = _Watch(settings, run, report), asyncio.Event()
    async with database.connection(settings) as db:
        unattended = not (await find_consumer(db, run.consumer, retired=True)).workers
    async with in_background(archive_quietly(settings)), task_group() as tasks:
        if run.consumer == HOUSEKEEPING and unattended:
            tasks.create_task(run_housekeeping(settings, app, ended))
        watching = tasks.create_task(keep_running(watch.until_result, ended))
        await asyncio.wait([watching], timeout=timeout)
        watching.cancel()
        ended.set()
    return watch.run


class _Watch:
    def __init__(self, settings: Settings, run: Run, report: Callable[[str], None]) -> None:
        self.run = run
        self._settings = settings
        self._report = report
        self._reported = ""
        self._changed = time.monotonic()

    async def until_result(self) -> None:
        async with database.connection(self._settings) as db:
            while self.run.under_way:
                if (state := await self._describe(db)) != self._reported:
                    self._report(state)
                    self._reported = state
                await asyncio.sleep(_POLL_SECONDS)
                [run] = await history.runs(db, self.run.stored_name, tick=self.run.tick, limit=1)
                if run != self.run:
                    self.run, self._changed = run, time.monotonic()

    async def _describe(self, db: Connection) -> str:
        run = self.run
        state = f"{run.job} is {run.status}"
        if run.status == "waiting":
            return f"{state} for a parent or an earlier run."
        if time.monotonic() - self._changed > _PATIENCE_SECONDS and run.status != "running":
            if (await db.execute(_IS_UNSENT, [run.event_id])).rowcount:
                return f"{state}, and its event is in the outbox. Is `fanline relay` running?"
            consumer = await find_consumer(db, run.consumer, retired=True)
            if not consumer.workers:
                worker = "scheduler" if run.consumer == HOUSEKEEPING else f"consume {run.consumer}"
                return f"{state}, but has no worker. Run `fanline {worker}`."
            if consumer.state != "active" or consumer.breaker == "open":
                return f"{state}, but {run.consumer} is held back. See `fanline status`."
        if run.status == "retrying":
            return f"{state}: {run.error}"
        return f"{run.job} is at step {run.step + 1}." if run.step else f"{state}."
