"""The scheduler's process: it plans ticks, is housekeeping's worker, and runs the monitor."""

import asyncio
from collections.abc import Mapping

import structlog

from fanline import Consumer
from fanline.jobs.scheduling import definitions
from fanline.jobs.scheduling.deaths import learn_of_deaths
from fanline.jobs.scheduling.graph import Graph, job_graph
from fanline.jobs.scheduling.planner import mend_runs, plan_due
from fanline.lifecycle import keep_running, task_group, wait_any
from fanline.maintenance.alerts import run_alerts
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring import run_monitor
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology.declare import declare_app
from fanline.worker.worker import run_worker

log = structlog.get_logger()

_STATEMENT_SECONDS = 60
_SHORTEST_PAUSE_SECONDS = 0.02
_UPKEEP_SECONDS = 10


async def run_scheduler(
    settings: Settings, app: Mapping[str, Consumer], stop: asyncio.Event
) -> None:
    """`app` includes housekeeping. Returns once `stop` is set. Needs the main thread."""
    graph = job_graph(app.values())
    await declare_owners(settings, app, {job.consumer for job in graph.values()})
    async with database.connection(settings) as db:
        graph = await definitions.register_app(db, graph)
    log.info("Scheduling", jobs=len(graph))
    async with task_group() as tasks:
        tasks.create_task(keep_running(lambda: _plan(settings, graph, stop), stop))
        tasks.create_task(keep_running(lambda: _keep_up(settings, app, graph, stop), stop))
        # A worker exits if a server is away as it starts, but this process has started already.
        tasks.create_task(keep_running(lambda: run_housekeeping(settings, app, stop), stop))
        tasks.create_task(run_monitor(settings, stop))
        tasks.create_task(run_alerts(settings, stop))


async def run_housekeeping(
    settings: Settings, app: Mapping[str, Consumer], stop: asyncio.Event
) -> None:
    await run_worker(settings, {HOUSEKEEPING: app[HOUSEKEEPING]}, HOUSEKEEPING, stop)


async def declare_owners(settings: Settings, app: Mapping[str, Consumer], owners: set[str]) -> None:
    """An event for a consumer that nobody has declared yet would become a dead letter."""
    if HOUSEKEEPING in owners:
        await declare_app(settings, [app[HOUSEKEEPING]], only=HOUSEKEEPING)
    if owners - {HOUSEKEEPING}:
        # All of the app, or the owners would get the only copy of other events.
        users = [consumer for name, consumer in app.items() if name != HOUSEKEEPING]
        await declare_app(settings, users, revive=False)


async def _plan(settings: Settings, graph: Graph, stop: asyncio.Event) -> None:
    async with database.connection(settings) as db:
        while not stop.is_set():
            async with database.deadline(settings, _STATEMENT_SECONDS):
                done = await plan_due(db, graph)
            for job, tick in done.planned:
                log.info("A job is due", job=job, tick=tick.isoformat())
            await wait_any(stop, timeout=max(done.pause, _SHORTEST_PAUSE_SECONDS))


async def _keep_up(
    settings: Settings, app: Mapping[str, Consumer], graph: Graph, stop: asyncio.Event
) -> None:
    """Apart from the planning, which must not wait for the broker."""
    async with database.connection(settings) as db:
        while not stop.is_set():
            async with database.deadline(settings, _STATEMENT_SECONDS):
                await definitions.renew(db, graph)
                await mend_runs(db, graph, app)
                await learn_of_deaths(settings, db)
            await wait_any(stop, timeout=_UPKEEP_SECONDS)
