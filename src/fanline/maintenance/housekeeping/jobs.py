"""Housekeeping's jobs. Each is transactional, and commits after every bounded step."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from fanline import Consumer, JobRun
from fanline.errors import UsageError
from fanline.maintenance.housekeeping.expiry import Expiry
from fanline.maintenance.housekeeping.rules import expiries
from fanline.maintenance.housekeeping.settings import HousekeepingSettings
from fanline.postgres.database import Connection
from fanline.producers import housekeeping as built_in
from fanline.settings import Settings

HOUSEKEEPING = "housekeeping"
_STEP_LIMIT = "10m"


def with_housekeeping(settings: Settings, app: Mapping[str, Consumer]) -> dict[str, Consumer]:
    """The app's consumers and the built-in one, with the jobs that this app has a use for."""
    if HOUSEKEEPING in app:
        raise UsageError(f"The consumer name {HOUSEKEEPING} is fanline's own. Rename yours.")
    housekeeping = Consumer(HOUSEKEEPING)
    cron = partial(housekeeping.cron, timeout=_STEP_LIMIT)
    retention = timedelta(seconds=HousekeepingSettings.load().retention)
    # Each run reads the whole inbox, which a long retention makes large.
    often = "17 * * * *" if retention < timedelta(days=7) else "17 */6 * * *"
    cron(often, name="housekeeping.expire")(partial(expire, expiries(settings, app), retention))
    if built_in.has(app, "timeline"):
        cron("43 3 * * *", name="housekeeping.trim")(built_in.trim_timelines)
    return {**app, HOUSEKEEPING: housekeeping}


async def expire(
    tables: Mapping[str, Expiry], retention: timedelta, run: JobRun, db: Connection
) -> None:
    """A step ends at the first table that has more to remove. The last checkpoint is the tally."""
    so_far = run.checkpoint or {"table": None, "after": None, "removed": {}}
    removed, after, names = so_far["removed"], so_far["after"], list(tables)
    if so_far["table"] in tables:
        names = names[names.index(so_far["table"]) :]
    else:
        after = None
    # Compiling would take longer than any of these statements runs.
    await db.execute("SET LOCAL jit = off")
    [(now,)] = await (await db.execute("SELECT now()")).fetchall()
    for name in names:
        step = await tables[name](db, now - retention, after)
        if step.removed:
            removed[name] = removed.get(name, 0) + step.removed
        if (after := step.resume) is not None:
            run.continue_with({"table": name, "after": after, "removed": removed})
            return
    run.checkpoint = {"removed": removed}
