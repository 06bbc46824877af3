"""Samples the pipeline and applies shedding. Any number of monitors may run."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from fanline.lifecycle import repeat_with
from fanline.logs import log
from fanline.maintenance.monitoring import charts, depths, shedding
from fanline.maintenance.monitoring.lag import backlog_age
from fanline.migrations.runner import installed
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.settings import Settings
from fanline.store import samples
from fanline.store.shedding import current_level
from fanline.topology.layout import Layout

_BUSY_SECONDS = 1
_IDLE_SECONDS = 4
_UNCHANGED_SECONDS = 10
_DEADLINE_SECONDS = 30
_OLDEST_COUNT_SECONDS = 30
# The timeout frees the lock of a frozen process. A lost sample is not worth a flush to disk.
_TAKE_TURN = """
    SELECT pg_try_advisory_xact_lock(hashtext('fanline'), hashtext(%s)), clock_timestamp(),
           set_config('idle_in_transaction_session_timeout', %s, true),
           set_config('synchronous_commit', 'off', true)
"""


class DueEvents:
    """Counts the outbox for at most a twentieth of the time: under an old snapshot that is slow."""

    def __init__(self) -> None:
        self._count, self._next_at = 0, 0.0

    async def read(self, db: database.Connection) -> int:
        if (began := time.monotonic()) >= self._next_at:
            self._count = (await depths.read_outbox(db)).due
            self._next_at = began + min(20 * (time.monotonic() - began), _OLDEST_COUNT_SECONDS)
        return self._count


async def run_monitor(settings: Settings, stop: asyncio.Event) -> None:
    """Returns once `stop` is set. It waits out an outage of either server."""
    thresholds = shedding.SheddingSettings.load().shed_thresholds
    due = DueEvents()

    async def sample(servers: depths.Servers) -> float | None:
        async with database.deadline(settings, _DEADLINE_SECONDS):
            changed = await monitor_once(servers, Layout(settings.prefix), thresholds, due)
        return _BUSY_SECONDS if changed else None

    await repeat_with(partial(depths.both_servers, settings), sample, _IDLE_SECONDS, stop)


async def monitor_once(
    servers: depths.Servers, layout: Layout, thresholds: Sequence[int], due: DueEvents
) -> bool:
    """Whether it found something changed. It yields to a monitor that has just sampled."""
    db, broker = servers
    if await samples.history(db, 0.9 * _BUSY_SECONDS):
        return False
    figures = depths.figures_of(known := await depths.read_depths(db, broker, layout, quick=True))
    for each in known:
        lag = await backlog_age(db, each) if each.backlog else 0
        figures[each.name] = replace(figures[each.name], lag=lag and round(lag, 2))
    outbox, protected = await due.read(db), [app.protected for app in await installed(db)]
    async with db.transaction():
        if not (now := await take_turn(db, "monitor", frozen_after="5s")):
            return False
        before, recent = await current_level(db), await samples.history(db, _UNCHANGED_SECONDS)
        seen = samples.Sample(now, outbox, before, figures)
        backlog = shedding.lasting_backlog([*recent, seen], protected)
        level = shedding.next_level(before, backlog, thresholds)
        if level or before:
            await shedding.hold(db, level, protected)
        sample = replace(seen, level=level)
        changed = not recent or replace(recent[-1], at=now) != sample
        if changed or level:
            await samples.record(db, sample)
            if not recent or recent[-1].at.minute != now.minute:
                await charts.fold_day(db)
    if level != before:
        log.warning("The shedding level changed", shedding=level, effect=shedding.EFFECTS[level])
    return changed


async def take_turn(db: database.Connection, chore: str, *, frozen_after: str) -> datetime | None:
    """Locks the chore until the transaction ends, and returns the time. None if another has it."""
    [(locked, now, *_)] = await fetch(db, _TAKE_TURN, [chore, frozen_after])
    return now if locked else None
