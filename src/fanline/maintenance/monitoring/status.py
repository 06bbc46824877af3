"""The whole pipeline at one moment: the one reading behind `status`, the metrics and the alerts."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import psycopg

from fanline.amqp.connection import connected
from fanline.dead_letters.browse import open_by_consumer
from fanline.errors import ServerAway
from fanline.maintenance.monitoring import depths, holds
from fanline.maintenance.monitoring.retention import HoldingBack, holding_back
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch, fetch_by_index
from fanline.settings import Settings
from fanline.store.dead_letters import IS_OPEN
from fanline.store.samples import Rates, Sample, history, rates_between
from fanline.store.shedding import current_level
from fanline.store.unsubscribed import Unsubscribed, list_unsubscribed
from fanline.topology import identity
from fanline.topology.layout import Layout

GROWTH_SECONDS = 300
_RATE_SECONDS = 13
_WATCH_SECONDS = 1
_WATCHED_SAMPLES = 6
_DEADLINE_SECONDS = 30

_HURRY = "SET LOCAL statement_timeout = '1s'"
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
# An event waited in its lane before it was held, and the log knows since when.
_OLDEST_HELD = """
    SELECT extract(epoch FROM now() - min(coalesce(
        (SELECT max(published_at) FROM fanline.event_log
         WHERE event_id = head.event_id AND coalesce(target, %(name)s) = %(name)s),
        held_at)))::float
    FROM (SELECT id FROM fanline.gates WHERE consumer = %(name)s AND events > 0
          ORDER BY since LIMIT 10) gates, LATERAL (
        SELECT event_id, held_at FROM fanline.held WHERE gate = gates.id AND taken_by IS NULL
        ORDER BY rank, id LIMIT 1
    ) head
"""
# Any publisher can name any consumer in a letter, so only registered names become labels.
_NEW_LETTERS = f"""
    SELECT consumer, letters, (
        SELECT error_type || ': ' || left(error, 300) FROM fanline.dead_letters WHERE id = latest
    ) AS error
    FROM (
        SELECT coalesce(known.name, '') AS consumer, count(*) AS letters, max(letter.id) AS latest
        FROM fanline.dead_letters letter
        LEFT JOIN fanline.consumers known ON known.name = consumer AND retired_at IS NULL
        WHERE {IS_OPEN} AND opened_at > now() - interval '15 minutes'
        GROUP BY 1
    ) fresh
"""
_JOBS = """
    SELECT name, failures.*, last.*,
           (SELECT extract(epoch FROM now() - min(created_at))::float FROM fanline.job_runs
            WHERE job = name AND status IN ('waiting', 'queued', 'running', 'retrying'))
               AS unfinished_seconds
    FROM fanline.jobs
    CROSS JOIN LATERAL (
        SELECT count(*) AS failed, (array_agg(left(error, 300) ORDER BY tick DESC))[1] AS error
        FROM fanline.job_runs WHERE job = name AND status = 'failed'
    ) failures
    LEFT JOIN LATERAL (
        SELECT extract(epoch FROM finished_at)::float AS succeeded_at,
               extract(epoch FROM finished_at - started_at)::float AS took_seconds
        FROM fanline.job_runs WHERE job = name AND status = 'succeeded' ORDER BY tick DESC LIMIT 1
    ) last ON true
    ORDER BY name
"""


@dataclass(frozen=True)
class ConsumerStatus(depths.ConsumerDepths):
    dead_letters: int
    held_keys: list[holds.HeldKey]
    """The ten of `keys_held` that have been held longest."""
    backlog_age_seconds: float | None
    rates: Rates | None
    """None unless a monitor runs or the status is being watched."""
    drain_seconds: float | None
    """None unless the backlog is shrinking or empty."""

    @property
    def key_held_seconds(self) -> float:
        return max((each.seconds for each in self.held_keys), default=0)


@dataclass(frozen=True)
class Status:
    at: datetime
    outbox: depths.Outbox
    queues: list[depths.QueueDepth]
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
        figures = depths.figures_of(self.consumers)
        return Sample(self.at, self.outbox.due, self.shedding_level, figures)


class Job(NamedTuple):
    name: str
    failed: int
    """Runs that wait for a person to replay or discard them."""
    error: str | None
    succeeded_at: float | None
    took_seconds: float | None
    unfinished_seconds: float | None


@dataclass(frozen=True)
class Reading:
    """The status, and what the metrics and the alerts need beyond it."""

    status: Status
    earlier: Sample
    """The oldest sample of the last `GROWTH_SECONDS`, or else the present."""
    unarchived: int | None
    """Dead letters that are still in the broker, unless that is away."""
    new_letters: list[tuple[str, int, str]]
    """A consumer ("" for no active one), its count, and its latest error."""
    jobs: list[Job]


async def read_status(
    settings: Settings,
    db: Connection,
    earlier: Sample | None = None,
    *,
    broker_seconds: float | None = None,
) -> Status:
    """Rates count from `earlier`, or else from the monitor's samples."""
    layout, error = Layout(settings.prefix), None
    try:
        async with asyncio.timeout(broker_seconds), connected(settings) as broker:
            await identity.check(db, broker, layout)  # Or it would show another's queues.
            known = await depths.read_depths(db, broker, layout)
            queues = [queue for each in known if each.queues for queue in each.queues.all]
            queues += [
                await depths.read_queue(broker, q) for q in (layout.dead, layout.undecodable)
            ]
    except (ServerAway, identity.NotTheOwner, TimeoutError) as away:
        error = str(away) or "RabbitMQ did not answer in time."
        known, queues = await depths.read_depths(db, None, layout), []
    now, outbox, level = await clock(db), await depths.read_outbox(db), await current_level(db)
    letters, recent = await open_by_consumer(db), await history(db, _RATE_SECONDS)
    sample = Sample(now, outbox.due, level, depths.figures_of(known))
    earlier = earlier or next(iter(recent), sample)
    consumers = [
        ConsumerStatus(
            **vars(each),
            dead_letters=letters.get(each.name, 0),
            held_keys=(keys := await holds.held_keys(db, each.name) if each.keys_held else []),
            backlog_age_seconds=await _backlog_age(db, each),
            rates=(rates := rates_between(earlier, sample, each.name)),
            drain_seconds=_drain_seconds(each.backlog or 0, rates.growth, keys) if rates else None,
        )
        for each in known
    ]
    dead, notices = sum(letters.values()), (await list_unsubscribed(db), await holding_back(db))
    return Status(now, outbox, queues, consumers, dead, level, bool(recent), error, *notices)


async def take_reading(settings: Settings, db: Connection, broker_seconds: float) -> Reading:
    status = await read_status(settings, db, broker_seconds=broker_seconds)
    return Reading(
        status,
        next(iter(await history(db, GROWTH_SECONDS)), status.as_sample()),
        status.queues[-2].ready if status.queues else None,
        await fetch(db, _NEW_LETTERS, prepare=False),
        [Job(*row) async for row in await db.execute(_JOBS, prepare=False)],
    )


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


def _drain_seconds(backlog: int, growth: float, keys: list[holds.HeldKey]) -> float | None:
    if not backlog:
        return 0
    if any(key.blocker_state == "dead" for key in keys):
        return None
    return backlog / -growth if growth < 0 else None


async def _backlog_age(db: Connection, consumer: depths.ConsumerDepths) -> float | None:
    """Of its oldest event. None without a backlog, or if the log does not tell in time."""
    if not consumer.queues:
        return None
    where = {"name": consumer.name, "types": consumer.event_types}
    rows = await fetch_by_index(db, _OLDEST_HELD, where) if consumer.held else []
    for vip, lane in ((True, consumer.queues.vip), (False, consumer.queues.normal)):
        if lane.ready:
            with suppress(psycopg.errors.QueryCanceled):
                rows += await fetch_by_index(db, _HEAD_OF_LANE, where | {"vip": vip}, _HURRY)
    return max((age for (age,) in rows if age is not None), default=None)
