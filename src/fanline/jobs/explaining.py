"""Tells an operator what a run waits for, and what a run by hand would leave undone."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import msgspec

from fanline.jobs.names import Directory
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.maintenance.monitoring import find_consumer
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import consumers, jobs
from fanline.store.jobs import Definition, Run

_UNFINISHED_PARENTS = """
    SELECT parent FROM fanline.job_runs run, unnest(parents) parent
    WHERE job = %s AND tick = %s AND NOT EXISTS (
        SELECT FROM fanline.job_runs
        WHERE job = parent AND tick = run.tick AND status = 'succeeded')
"""
_UNSENT = """
    SELECT available_at > now() FROM fanline.outbox WHERE vip AND event_id = %s LIMIT 1
"""
# The job's latest run that is failed or held, and the failed run that is the cause.
_CAUSE = """
    WITH RECURSIVE above AS (
        (SELECT job, tick, status, parents FROM fanline.job_runs
         WHERE job = %s AND status IN ('failed', 'held') ORDER BY tick DESC LIMIT 1)
        UNION
        SELECT run.job, run.tick, run.status, run.parents FROM above
        JOIN fanline.job_runs run ON run.job = ANY(above.parents) AND run.tick = above.tick
        WHERE above.status = 'held' AND run.status IN ('failed', 'held')
    )
    SELECT job, tick, ARRAY(SELECT job FROM fanline.job_runs WHERE tick = above.tick
                            AND status = 'held' AND above.job = ANY(parents) ORDER BY job)
    FROM above WHERE status = 'failed' ORDER BY job LIMIT 1
"""


@dataclass(frozen=True)
class Advice:
    """Before a run with no tick. A run of `job` with `tick` is the replay that it recommends."""

    kind: Literal["failed", "held"]
    """What one of the job's own runs is."""
    message: str
    job: str
    tick: datetime

    @property
    def command(self) -> str:
        return run_command(self.job, self.tick)


def run_command(job: str, tick: datetime) -> str:
    return f"fanline jobs run {job} --tick {tick:%Y-%m-%dT%H:%M:%SZ}"


async def advice_for(db: Connection, job: Definition) -> Advice | None:
    if not (found := await fetch(db, _CAUSE, [job.name])):
        return None
    [(cause, tick, children)], known = found, Directory({}, await jobs.definitions(db))
    [run] = await jobs.runs(db, cause, tick=tick, limit=1)
    name, when = known.shortest(cause), f"{run.tick:%Y-%m-%dT%H:%M:%SZ}"
    if cause != job.name:
        message = (
            f"{job.own_name} is held, since the run of {name} at {when} failed. A run now goes "
            f"ahead without {name}, and the held run stays held."
        )
        return Advice("held", message, name, run.tick)
    held = f", and {', '.join(map(known.shortest, children))} held" if children else ""
    message = (
        f"The run of {name} at {when} failed. A run now is another, and leaves it failed{held}."
    )
    return Advice("failed", message, name, run.tick)


async def explained_runs(db: Connection, job: str, *, limit: int) -> list[Run]:
    return await explained(db, await jobs.runs(db, job, limit=limit))


async def explained(db: Connection, runs: list[Run]) -> list[Run]:
    """With their `result` and their `why`."""
    masks, shown = await consumers.masks(db), []
    for run in runs:
        result = run.checkpoint if run.status == "succeeded" else None
        result = msgspec.json.decode(masks.in_body(msgspec.json.encode(result)))
        shown.append(replace(run, result=result, why=await _why(db, run)))
    return shown


async def _why(db: Connection, run: Run) -> str | None:
    if run.status == "held":
        return f"{run.error} It goes on once that has succeeded."
    if run.status == "waiting":
        parents = [p for (p,) in await fetch(db, _UNFINISHED_PARENTS, [run.stored_name, run.tick])]
        return f"It waits for {', '.join(parents) or 'an earlier run of its job'}."
    if run.status in ("queued", "retrying"):
        return await obstacle(db, run) or (
            "It waits for a worker to take it." if run.status == "queued" else "It is tried again."
        )
    return None


async def obstacle(db: Connection, run: Run) -> str | None:
    """What keeps a queued run from a worker, if anything is known to."""
    if await fetch(db, _UNSENT, [run.event_id]) == [(False,)]:
        return "Its event is in the outbox. Is `fanline relay` running?"
    name, consumer = run.consumer, await find_consumer(db, run.consumer, retired=True)
    if consumer.state == "paused":
        return f"{name} is paused. Run `fanline consumers resume {name}`."
    if not consumer.workers:
        worker = "scheduler" if name == HOUSEKEEPING else f"consume {name}"
        return f"{name} has no worker. Run `fanline {worker}`."
    if consumer.state != "active" or consumer.breaker == "open":
        return f"{name} is held back. See `fanline status`."
    return None
