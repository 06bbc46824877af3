"""The job that removes old rows, and the list of the tables that it goes through."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from fanline import JobRun
from fanline.errors import ServerAway
from fanline.migrations import runner
from fanline.outbox_relay.accounting.locating import LONG_AGO
from fanline.outbox_relay.accounting.observing import observe_twice
from fanline.outbox_relay.accounting.owed import LANES
from fanline.postgres.database import Connection, connection
from fanline.postgres.queries import clock, fetch_value
from fanline.settings import Settings
from fanline.store import (
    attempts,
    consumers,
    crash_marks,
    dead_letter_actions,
    dead_letters,
    erasing,
    event_log,
    expiry,
    held,
    inbox,
    jobs,
    keys,
    orphans,
    parcels,
    places,
    recalls,
    rewinds,
    task_results,
    unsubscribed,
    watermarks,
    workers,
)
from fanline.store.expiry import Expiry, Step

# For one step, whose transaction is open meanwhile, and for a whole run.
_LONGEST_REST, _LONGEST_PATIENCE = timedelta(seconds=5), timedelta(minutes=10)
_LOOK_SECONDS = 0.5


def expiries(settings: Settings) -> dict[str, Expiry]:
    """A new table that can grow gets a line here, and a row under Retention in the manual.

    The order matters: an inbox row outlasts its log rows and letters, and a run its inbox rows.
    """
    return {
        "event_log": event_log.expire,
        "dead_letters": partial(_expire_dead_letters, settings),
        "dead_letter_actions": dead_letter_actions.expire,
        "withdrawn": dead_letters.expire_withdrawn,
        "inbox": inbox.expire,
        "attempts": attempts.expire,
        "recalls": recalls.expire,
        "erased": erasing.expire,
        "keys": keys.expire,
        "places": places.expire,
        "gates": held.expire_gates,
        "jobs": jobs.expire,
        "job_runs": jobs.expire_runs,
        "crash_marks": crash_marks.expire,
        "workers": workers.expire,
        "rewinds": rewinds.expire,
        "unsubscribed": unsubscribed.expire,
        "parcels": parcels.expire,
        "orphans": orphans.expire,
        "task_results": task_results.expire,
    }


async def expire(
    settings: Settings,
    of_apps: Mapping[str, Mapping[str, Expiry]],
    retention: timedelta,
    run: JobRun,
    db: Connection,
) -> None:
    """A step ends at the first table that has more to remove. The last checkpoint is the tally."""
    tables = expiries(settings)
    for app in await runner.installed(db):
        tables |= of_apps[app.title]
    async with connection(settings) as own:
        await _give_way_to_backlog(own, until=run.tick + min(retention / 5, _LONGEST_PATIENCE))
    so_far = run.checkpoint or {"table": None, "after": None, "removed": {}}
    removed, after, names = so_far["removed"], None, list(tables)
    if so_far["table"] in tables:
        after, names = so_far["after"], names[names.index(so_far["table"]) :]
    else:
        async with connection(settings) as own:
            await _record_how_far_lanes_are(settings, own)
    # Compiling would take longer than any of these statements runs.
    await db.execute("SET LOCAL jit = off")
    now = await fetch_value(db, "SELECT now()")
    for name in names:
        count, after = await tables[name](db, now - retention, after)
        if count:
            removed[name] = removed.get(name, 0) + count
        if after is not None:
            run.continue_with({"table": name, "after": after, "removed": removed})
            return
    run.checkpoint = {"removed": removed}


async def _give_way_to_backlog(db: Connection, *, until: datetime) -> None:
    """Expiry takes a quarter of the CPU that the events took, and nobody is waiting for it."""
    until = min(until, await clock(db) + _LONGEST_REST)
    while await event_log.is_taking_backlog(db) and await clock(db) < until:
        await asyncio.sleep(_LOOK_SECONDS)


async def _record_how_far_lanes_are(settings: Settings, db: Connection) -> None:
    """The log and the inbox keep the rows of what may be in a lane: all, if it cannot be seen."""
    names, observed = [consumer.name for consumer in await consumers.active(db)], {}
    with suppress(ServerAway):
        observed = await observe_twice(settings, db, names)
    for name in names:
        for vip in LANES:
            times = [
                seen.lanes[vip].passed_at if seen.lanes[vip].ready else seen.logged_until
                for seen in observed.get(name, [])
            ]
            passed = {"name": name, "vip": vip, "at": min(times, default=LONG_AGO)}
            await db.execute(watermarks.SET_PASSED, passed)


async def _expire_dead_letters(
    settings: Settings, _db: Connection, cutoff: datetime, _after: Any
) -> Step:
    # It takes the archiver's lock, which must not last until the job's step commits.
    async with connection(settings) as own:
        return expiry.until_none_left(await dead_letters.expire(own, cutoff, expiry.STEP_ROWS))
