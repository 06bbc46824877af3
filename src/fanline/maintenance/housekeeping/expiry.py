"""The job that removes old rows, and the list of the tables that it goes through."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from fanline import Consumer, JobRun
from fanline.errors import ServerAway
from fanline.jobs.scheduling import history
from fanline.outbox_relay.accounting.locating import LONG_AGO
from fanline.outbox_relay.accounting.observing import observe_twice
from fanline.outbox_relay.accounting.owed import LANES
from fanline.postgres.database import Connection, connection
from fanline.settings import Settings
from fanline.store import (
    attempts,
    consumers,
    crash_marks,
    dead_letter_actions,
    dead_letters,
    event_log,
    expiry,
    inbox,
    orphans,
    rewinds,
    unsubscribed,
    watermarks,
    workers,
)
from fanline.store.expiry import Expiry as Expiry
from fanline.store.expiry import Step
from fanline.store.expiry import deleting as deleting


def expiries(settings: Settings, app: Mapping[str, Consumer]) -> dict[str, Expiry]:
    """A new table that can grow gets a line here, and a row under Retention in the manual.

    The order matters: an inbox row outlasts its log rows and letters, and a run its inbox rows.
    """
    from fanline.producers import housekeeping as built_in

    tables: dict[str, Expiry] = {
        "event_log": partial(_expire_event_log, settings),
        "dead_letters": partial(_expire_dead_letters, settings),
        "dead_letter_actions": _limited(dead_letter_actions.expire),
        "withdrawn": _limited(dead_letters.expire_withdrawn),
        "inbox": inbox.expire,
        "attempts": attempts.expire,
        "jobs": deleting(history.EXPIRE_JOBS),
        "job_runs": deleting(history.EXPIRE_RUNS),
        "crash_marks": crash_marks.expire,
        "workers": workers.expire,
        "rewinds": _limited(rewinds.expire),
        "unsubscribed": deleting(unsubscribed.EXPIRE),
        "orphans": deleting(orphans.EXPIRE),
        "idempotency_keys": _idempotency_keys,
        "uncounted_follows": _uncounted_follows,
    }
    if built_in.has(app, "push"):
        tables["push_deliveries"] = built_in.push_deliveries()
    if built_in.has(app, "analytics"):  # Last, since counting waits until their step commits.
        tables |= {"author_hours": built_in.author_hours, "hourly_totals": built_in.hourly_totals}
    return tables


async def expire(
    tables: Mapping[str, Expiry], retention: timedelta, run: JobRun, db: Connection
) -> None:
    """A step ends at the first table that has more to remove. The last checkpoint is the tally."""
    so_far = run.checkpoint or {"table": None, "after": None, "removed": {}}
    removed, after, names = so_far["removed"], None, list(tables)
    if so_far["table"] in tables:
        after, names = so_far["after"], names[names.index(so_far["table"]) :]
    # Compiling would take longer than any of these statements runs.
    await db.execute("SET LOCAL jit = off")
    [(now,)] = await (await db.execute("SELECT now()")).fetchall()
    for name in names:
        count, after = await tables[name](db, now - retention, after)
        if count:
            removed[name] = removed.get(name, 0) + count
        if after is not None:
            run.continue_with({"table": name, "after": after, "removed": removed})
            return
    run.checkpoint = {"removed": removed}


async def _expire_event_log(
    settings: Settings, db: Connection, cutoff: datetime, after: Any
) -> Step:
    if after is None:  # The first step of a run. The inbox's rule reads the result too.
        async with connection(settings) as own:
            await _record_how_far_lanes_are(settings, own)
    return await event_log.expire(db, cutoff, after)


async def _record_how_far_lanes_are(settings: Settings, db: Connection) -> None:
    """A copy in a lane needs its event's rows. A lane that cannot be seen keeps all of them."""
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


def _limited(delete: Callable[[Connection, datetime, int], Awaitable[int]]) -> Expiry:
    async def step(db: Connection, cutoff: datetime, _after: Any) -> Step:
        return expiry.until_none_left(await delete(db, cutoff, expiry.STEP_ROWS))

    return step


async def _idempotency_keys(db: Connection, cutoff: datetime, _after: Any) -> Step:
    statement = "SELECT fanline.expire_idempotency_keys(now() - %s, %s)"
    [(removed,)] = await (await db.execute(statement, [cutoff, expiry.STEP_ROWS])).fetchall()
    return expiry.until_none_left(removed)


async def _uncounted_follows(db: Connection, _cutoff: datetime, _after: Any) -> Step:
    """What an import that was killed has left."""
    [(counted,)] = await (await db.execute("SELECT fanline.count_uncounted_follows()")).fetchall()
    return Step(int(counted), resume=counted or None)
