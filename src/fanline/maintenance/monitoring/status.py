"""The whole pipeline at one moment, as `status` and the console show it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from fanline.amqp.connection import connected
from fanline.amqp.transport import Denied
from fanline.dead_letters.browse import open_by_consumer
from fanline.errors import ServerAway
from fanline.maintenance.monitoring import depths, holds, servers
from fanline.maintenance.monitoring.lag import backlog_age
from fanline.maintenance.monitoring.retention import HoldingBack, holding_back
from fanline.maintenance.monitoring.services import SourceStatus, SubscriberStatus, read_services
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch
from fanline.settings import Settings
from fanline.store import processes
from fanline.store.samples import Rates, Sample, history, rates_between
from fanline.store.shedding import current_level
from fanline.store.unsubscribed import Unsubscribed, list_unsubscribed
from fanline.topology import identity
from fanline.topology.layout import Layout

_RATE_SECONDS = 13
_DELAYS = """
    SELECT DISTINCT ON (consumer) consumer, delays_ms FROM fanline.workers
    ORDER BY consumer, seen_at DESC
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
    processes: dict[str, processes.Presence]
    """The relays, the archivers and the schedulers."""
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
    sources: list[SourceStatus]
    subscribers: list[SubscriberStatus]

    def as_sample(self) -> Sample:
        figures = depths.figures_of(self.consumers)
        return Sample(self.at, self.outbox.due, self.shedding_level, figures)


async def read_status(
    settings: Settings,
    db: Connection,
    earlier: Sample | None = None,
    letters: Mapping[str | None, int] | None = None,
) -> Status:
    """Rates count from `earlier`, or else from the monitor's samples.

    letters: the open ones by consumer, if the caller has counted them already.
    """
    known, queues, error = await depths_if_known(settings, db)
    now, outbox, level = await clock(db), await depths.read_outbox(db), await current_level(db)
    letters = await open_by_consumer(db) if letters is None else letters
    recent = await history(db, _RATE_SECONDS)
    sample = Sample(now, outbox.due, level, depths.figures_of(known))
    earlier = earlier or next(iter(recent), sample)
    consumers = [
        ConsumerStatus(
            **vars(each),
            dead_letters=letters.get(each.name, 0),
            held_keys=(keys := await holds.held_keys(db, each.name) if each.keys_held else []),
            backlog_age_seconds=await backlog_age(db, each),
            rates=(rates := rates_between(earlier, sample, each.name)),
            drain_seconds=_drain_seconds(each.backlog or 0, rates.growth, keys) if rates else None,
        )
        for each in known
    ]
    dead, notices = sum(letters.values()), (await list_unsubscribed(db), await holding_back(db))
    seen = await processes.seen(db)
    running = {role: seen.get(role, processes.Presence()) for role in processes.ROLES}
    return Status(
        now,
        outbox,
        queues,
        running,
        consumers,
        dead,
        level,
        bool(recent),
        error,
        *notices,
        **vars(await read_services(db)),
    )


async def depths_if_known(
    settings: Settings, db: Connection
) -> tuple[list[depths.ConsumerDepths], list[depths.QueueDepth], str | None]:
    """With the reason, if the broker's part is missing."""
    layout = Layout(settings.prefix)

    async def with_broker() -> tuple[list[depths.ConsumerDepths], list[depths.QueueDepth]]:
        async with connected(settings) as broker:
            await identity.check(db, broker, layout)  # Or it would show another's queues.
            known = await depths.read_depths(db, broker, layout)
            dead = [await depths.read_queue(broker, q) for q in (layout.dead, layout.undecodable)]
        reported = dict(await fetch(db, _DELAYS))
        known = [_with_used_queues(settings, each, reported.get(each.name)) for each in known]
        return known, [queue for each in known if each.queues for queue in each.queues.all] + dead

    try:
        ping = partial(servers.ping_broker, settings)
        return *await servers.while_answering(with_broker(), ping), None
    except (ServerAway, Denied, identity.NotTheOwner) as away:
        return await depths.read_depths(db, None, layout), [], servers.plainly(away)


def _with_used_queues(
    settings: Settings, consumer: depths.ConsumerDepths, delays_ms: list[int] | None
) -> depths.ConsumerDepths:
    """Every consumer has the default delays' queues, for parking, and keeps those of older code."""
    if not (queues := consumer.queues):
        return consumer
    if delays_ms is None:  # No worker tells, so delays other than the default are taken as its own.
        default = settings.default_retry.tiers_ms
        delays_ms = list({*consumer.retry_tiers_ms} - default or default)
    used = {Layout(settings.prefix).retry_queue(consumer.name, ms) for ms in delays_ms}
    shown = [
        queue for queue in queues.retries if queue.name in used or queue.ready or queue.missing
    ]
    return replace(consumer, queues=replace(queues, retries=shown))


def _drain_seconds(backlog: int, growth: float, keys: list[holds.HeldKey]) -> float | None:
    if not backlog:
        return 0
    if any(key.blocker_state == "dead" for key in keys):
        return None
    return backlog / -growth if growth < 0 else None
