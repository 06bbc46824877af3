"""The whole pipeline at one moment."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import psycopg

from fanline.amqp.connection import connected
from fanline.dead_letters.browse import open_by_consumer
from fanline.errors import ServerAway
from fanline.maintenance.monitoring import samples, shedding
from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.maintenance.monitoring.depths import (
    ConsumerQueues,
    Outbox,
    QueueDepth,
    read_outbox,
    read_queue,
    read_queues,
)
from fanline.maintenance.monitoring.held import count_held, oldest_held
from fanline.maintenance.monitoring.retention import HoldingBack, holding_back
from fanline.maintenance.monitoring.samples import Figures, Rates, Sample, rates_between
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.topology.unsubscribed import Unsubscribed, list_unsubscribed

_RATE_SECONDS = 12
_WATCH_SECONDS = 1
_WATCHED_SAMPLES = 6
_DEADLINE_SECONDS = 30

_NOW = "SELECT clock_timestamp()"
_GIVE_UP_SOON = "SET LOCAL statement_timeout = '1s'; SET LOCAL jit = off"
# A lane is first in, first out, so its head is where the log turns from handled to not handled.
# Bisecting the time finds that in some forty lookups, however long the backlog is.
_HEAD_OF_LANE = """
    WITH RECURSIVE search (handled, head, found) AS (
        SELECT min(published_at) - interval '1 millisecond', now(), false FROM fanline.event_log
        UNION ALL
        SELECT CASE WHEN waits THEN handled ELSE middle END,
               CASE WHEN waits THEN published_at ELSE head END, found OR waits IS TRUE
        FROM search
        CROSS JOIN LATERAL (SELECT handled + (head - handled) / 2 AS middle) halved
        LEFT JOIN LATERAL (
            SELECT published_at, coalesce(
                (SELECT false FROM fanline.inbox
                 WHERE consumer = %(name)s AND event_id = log.event_id),
                (SELECT false FROM fanline.dead_letters
                 WHERE consumer = %(name)s AND event_id = log.event_id),
                true) AS waits
            FROM fanline.event_log log
            WHERE published_at > handled AND published_at <= middle AND vip = %(vip)s
              AND event_type = ANY(%(types)s)
              AND (target = %(name)s OR target IS NULL AND published_at >= (
                   SELECT since FROM fanline.subscriptions
                   WHERE consumer = %(name)s AND event_type = log.event_type))
            ORDER BY published_at DESC, id DESC LIMIT 1
        ) latest ON true
        WHERE head - handled > interval '1 millisecond'
    )
    SELECT extract(epoch FROM now() - min(head))::float FROM search WHERE found
"""


@dataclass(frozen=True)
class ConsumerStatus(ConsumerState):
    dead_letters: int
    held: int
    """Events that wait in PostgreSQL for a busy handler, so that the lanes keep moving."""
    queues: ConsumerQueues | None
    """This and all below are None while the broker is away."""
    backlog: int | None
    """In the lanes, and held."""
    backlog_age_seconds: float | None
    rates: Rates | None
    """None unless a monitor runs or the status is being watched."""
    drain_seconds: float | None


@dataclass(frozen=True)
class Status:
    at: datetime
    outbox: Outbox
    queues: list[QueueDepth]
    """Every consumer's, and then the two for dead letters."""
    consumers: list[ConsumerStatus]
    dead_letters: int
    """The open ones. What is still in the broker's queue is not among them."""
    shedding_level: int
    monitored: bool
    broker_error: str | None
    unsubscribed: list[Unsubscribed]
    """Types that were published while nobody subscribed to them, the latest first."""
    holding_back: list[HoldingBack]
    """The consumers for whose sake rows are kept past the retention."""

    def as_sample(self) -> Sample:
        figures = {c.name: Figures.of(c, c.queues, c.held) for c in self.consumers if c.queues}
        return Sample(self.at, self.outbox.due, self.shedding_level, figures)


async def read_status(settings: Settings, db: Connection, earlier: Sample | None = None) -> Status:
    """Rates are reckoned from `earlier`, or else from the monitor's samples."""
    known = await list_consumers(db)
    layout, error = Layout(settings.prefix), None
    try:
        async with connected(settings) as broker:
            await identity.check(db, broker, layout)  # Or it would show another's queues.
            owned = {
                c.name: await read_queues(broker, layout, c.name, c.retry_tiers_ms) for c in known
            }
            shared = [
                await read_queue(broker, queue) for queue in (layout.dead, layout.undecodable)
            ]
    except (ServerAway, identity.NotTheOwner) as away:
        owned, shared, error = {}, [], str(away)
    [(now,)] = await (await db.execute(_NOW)).fetchall()
    outbox, level = await read_outbox(db), await shedding.current_level(db)
    letters, held = await open_by_consumer(db), await count_held(db)
    recent = await samples.history(db, _RATE_SECONDS + 1)
    figures = {
        c.name: Figures.of(c, owned[c.name], held.get(c.name, 0)) for c in known if c.name in owned
    }
    sample = Sample(now, outbox.due, level, figures)
    earlier = earlier or next(iter(recent), sample)

    consumers = []
    for consumer in known:
        queues, rates = owned.get(consumer.name), rates_between(earlier, sample, consumer.name)
        own_held = held.get(consumer.name, 0)
        backlog = queues.backlog + own_held if queues else 0
        consumers.append(
            ConsumerStatus(
                **vars(consumer),
                dead_letters=letters.get(consumer.name, 0),
                held=own_held,
                queues=queues,
                backlog=backlog if queues else None,
                backlog_age_seconds=await _age(db, consumer, queues, own_held) if queues else None,
                rates=rates,
                drain_seconds=rates.seconds_to_drain(backlog) if rates and queues else None,
            )
        )
    every_queue = [queue for queues in owned.values() for queue in queues.all] + shared
    dead = sum(letters.values())
    notices = await list_unsubscribed(db), await holding_back(db)
    return Status(now, outbox, every_queue, consumers, dead, level, bool(recent), error, *notices)


async def watch_status(settings: Settings) -> AsyncIterator[Status | ServerAway]:
    """One each second, for ever, with rates of its own. An error means that PostgreSQL is away."""
    seen: deque[Sample] = deque(maxlen=_WATCHED_SAMPLES)
    while True:
        try:
            async with database.connection(settings) as db:
                while True:
                    async with database.deadline(settings, _DEADLINE_SECONDS):
                        status = await read_status(settings, db, seen[0] if seen else None)
                    seen.append(status.as_sample())
                    yield status
                    await asyncio.sleep(_WATCH_SECONDS)
        except ServerAway as error:
            yield error
            await asyncio.sleep(_WATCH_SECONDS)


async def _age(
    db: Connection, consumer: ConsumerState, queues: ConsumerQueues, held: int
) -> float | None:
    """Of the oldest event. None without a backlog, or if the log does not tell in time."""
    ages = []
    if held and (oldest := await oldest_held(db, consumer.name)) is not None:
        ages.append(oldest)
    for vip, lane in ((True, queues.vip), (False, queues.normal)):
        if lane.ready:
            with suppress(psycopg.errors.QueryCanceled):
                async with db.transaction():
                    await db.execute(_GIVE_UP_SOON, prepare=False)
                    where = {"name": consumer.name, "types": consumer.event_types, "vip": vip}
                    cursor = await db.execute(_HEAD_OF_LANE, where, prepare=False)
                    ages += [age for (age,) in await cursor.fetchall() if age is not None]
    return max(ages, default=None)
