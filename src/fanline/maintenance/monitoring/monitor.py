"""Samples the pipeline and applies shedding. Any number of monitors may run."""

import asyncio
from collections.abc import Sequence

import structlog

from fanline.amqp.connection import Broker, connected
from fanline.lifecycle import keep_running, wait_any
from fanline.maintenance.monitoring import samples, shedding
from fanline.maintenance.monitoring.consumers import list_consumers
from fanline.maintenance.monitoring.depths import read_outbox, read_queues
from fanline.maintenance.monitoring.held import count_held
from fanline.maintenance.monitoring.samples import Figures, Sample
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology.layout import Layout

log = structlog.get_logger()

_BUSY_SECONDS = 1
_IDLE_SECONDS = 4
_UNCHANGED_SECONDS = 10
# A queue reports 0 while its leader is away, so a level ends only after this long below its mark.
_CALM_SECONDS = 4
_DEADLINE_SECONDS = 30
_NOW = "SELECT clock_timestamp()"
# The timeout frees the lock of a frozen monitor. A lost sample is not worth a flush to disk.
_TAKE_TURN = """
    SELECT pg_try_advisory_xact_lock(hashtext('fanline'), hashtext('monitor')),
           set_config('idle_in_transaction_session_timeout', '5s', true),
           set_config('synchronous_commit', 'off', true)
"""


async def run_monitor(settings: Settings, stop: asyncio.Event) -> None:
    """Returns once `stop` is set. It waits out an outage of either server."""
    thresholds = shedding.SheddingSettings.load().shed_thresholds
    layout = Layout(settings.prefix)

    async def session() -> None:
        async with database.connection(settings) as db, connected(settings) as broker:
            while not stop.is_set():
                async with database.deadline(settings, _DEADLINE_SECONDS):
                    busy = await monitor_once(db, broker, layout, thresholds)
                await wait_any(stop, timeout=_BUSY_SECONDS if busy else _IDLE_SECONDS)

    await keep_running(session, stop)


async def monitor_once(
    db: database.Connection, broker: Broker, layout: Layout, thresholds: Sequence[int]
) -> bool:
    """Whether it found something changed. It yields to a monitor that has just sampled."""
    if await samples.history(db, 0.9 * _BUSY_SECONDS):
        return False
    held = await count_held(db)
    figures = {
        each.name: Figures.of(
            each,
            await read_queues(broker, layout, each.name, each.retry_tiers_ms),
            held.get(each.name, 0),
        )
        for each in await list_consumers(db)
    }
    outbox = await read_outbox(db)
    async with db.transaction():
        [(my_turn, *_)] = await (await db.execute(_TAKE_TURN)).fetchall()
        if not my_turn:
            return False
        [(now,)] = await (await db.execute(_NOW)).fetchall()
        before = await shedding.current_level(db)
        recent = await samples.history(db, _UNCHANGED_SECONDS)
        seen = Sample(now, outbox.due, before, figures)
        level = shedding.next_level(before, _lasting_backlog([*recent, seen]), thresholds)
        if level or before:
            await shedding.hold(db, level)
        sample = Sample(now, outbox.due, level, figures)
        changed = not recent or _content(recent[-1]) != _content(sample)
        if changed or level:
            await samples.record(db, sample)
    if level != before:
        log.warning("The shedding level changed", shedding=level, effect=shedding.EFFECTS[level])
    return changed


def _lasting_backlog(recent: list[Sample]) -> int:
    """The protected consumer's largest backlog lately, and in at least its last two samples."""
    calm = [s for s in recent if (recent[-1].at - s.at).total_seconds() < _CALM_SECONDS]
    protected = [sample.consumers.get(shedding.PROTECTED) for sample in (*calm, *recent[-2:])]
    return max((figures.backlog for figures in protected if figures), default=0)


def _content(sample: Sample) -> object:
    return sample.outbox, sample.level, sample.consumers
