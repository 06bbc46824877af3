"""How much waits where. The status, the monitor and the autoscaler all read it from here."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from fanline.amqp.connection import Broker, connected
from fanline.maintenance.monitoring import holds
from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_by_index
from fanline.settings import Settings
from fanline.store import packs
from fanline.store.samples import ConsumerSample
from fanline.topology.layout import Layout

Servers = tuple[Connection, Broker]

EXACT_ROWS = 50_000
"""A larger count comes from a sample of the table's pages."""
_SAMPLED_PAGES = 1500

# An old snapshot keeps published rows at the start of the index, so that is walked only once.
_COUNT_OUTBOX = """
    WITH ends AS MATERIALIZED (
        SELECT is_vip, (SELECT min(available_at) FROM fanline.outbox
                        WHERE vip = is_vip AND available_at <= now()) AS oldest,
                       (SELECT min(available_at) FROM fanline.outbox
                        WHERE vip = is_vip AND available_at > now()) AS soonest
        FROM (VALUES (true), (false)) AS lane (is_vip)
    )
    SELECT (SELECT count(*) FROM (
                SELECT FROM ends, LATERAL (
                    SELECT FROM fanline.outbox
                    WHERE vip = is_vip AND available_at BETWEEN oldest AND now() OFFSET 0) lane
                LIMIT %(limit)s) due),
           (SELECT count(*) FROM (
                SELECT FROM fanline.outbox
                WHERE vip IN (true, false) AND available_at > now() LIMIT %(limit)s) deferred),
           extract(epoch FROM now() - min(oldest))::float,
           extract(epoch FROM min(soonest) - now())::float
    FROM ends
"""
# The same pages each time, so that a backlog which stands still does not seem to move.
_ESTIMATE = """
    WITH share AS (SELECT least(1, %s::float * current_setting('block_size')::int
                                   / greatest(pg_relation_size('fanline.outbox'), 1)))
    SELECT available_at <= now(), (count(*) / (TABLE share))::bigint
    FROM fanline.outbox TABLESAMPLE SYSTEM (100 * (TABLE share)) REPEATABLE (0) GROUP BY 1
"""
_MAY_BE_OWED = """
    SELECT name FROM fanline.consumers
    WHERE (SELECT min(due_at) FROM fanline.expected WHERE consumer = name) IS NOT NULL
       OR (SELECT max(published_at) FROM fanline.event_log) >= (
           SELECT coalesce(min(published_at), '-infinity') FROM fanline.watermarks
           WHERE consumer = name)
"""


@dataclass(frozen=True)
class Outbox:
    due: int
    deferred: int
    estimated: bool
    age_seconds: float | None
    """How long the oldest due row has been due."""
    next_due_seconds: float | None


@dataclass(frozen=True)
class QueueDepth:
    name: str
    ready: int
    """In events. Leaves out what has been delivered and not yet acknowledged."""
    attached: int
    missing: bool = False


@dataclass(frozen=True)
class ConsumerQueues:
    vip: QueueDepth
    normal: QueueDepth
    retries: list[QueueDepth]

    @property
    def all(self) -> list[QueueDepth]:
        return [self.vip, self.normal, *self.retries]

    @property
    def backlog(self) -> int:
        return self.vip.ready + self.normal.ready

    @property
    def retrying(self) -> int:
        return sum(queue.ready for queue in self.retries)

    @property
    def attached(self) -> int:
        """How many workers the broker delivers to."""
        return max(self.vip.attached, self.normal.attached)


@dataclass(frozen=True)
class ConsumerDepths(holds.Totals, ConsumerState):
    queues: ConsumerQueues | None
    """This and the next are None while the broker is away."""
    backlog: int | None
    """In the lanes, and held."""


@asynccontextmanager
async def both_servers(settings: Settings) -> AsyncIterator[Servers]:
    async with database.connection(settings) as db, connected(settings) as broker:
        yield db, broker


async def read_depths(
    db: Connection,
    broker: Broker | None,
    layout: Layout,
    *,
    retired: bool = False,
    quick: bool = False,
) -> list[ConsumerDepths]:
    """`quick` is for a caller that polls. It takes an idle consumer's queues to be empty."""
    owed = {name for (name,) in await fetch(db, _MAY_BE_OWED, prepare=False)} if quick else ()
    totals, depths = await holds.totals(db), []
    for each in await list_consumers(db, retired=retired):
        held, queues, backlog = totals.get(each.name, holds.Totals(0, 0, 0)), None, None
        if broker and each.state != "retired":
            if quick and _has_idle_worker(each) and each.name not in owed:
                lanes = (QueueDepth(layout.lane(each.name, vip=vip), 0, 1) for vip in (True, False))
                queues = ConsumerQueues(next(lanes), next(lanes), [])
            else:
                queues = await read_queues(db, broker, layout, each.name, each.retry_tiers_ms)
            backlog = queues.backlog + held.held
        depths.append(ConsumerDepths(**vars(each), **vars(held), queues=queues, backlog=backlog))
    return depths


def _has_idle_worker(consumer: ConsumerState) -> bool:
    """It would have something in hand if another publisher had sent anything."""
    takes_events = consumer.state == "active" and consumer.breaker == "closed"
    return takes_events and bool(consumer.workers) and not consumer.in_flight


def figures_of(consumers: Iterable[ConsumerDepths]) -> dict[str, ConsumerSample]:
    """What a sample keeps of them."""
    return {
        c.name: ConsumerSample(
            c.backlog or 0,
            c.queues.retrying,
            c.outcomes.get("done", 0),
            c.failed,
            c.handled.calls,
            c.handled.seconds,
        )
        for c in consumers
        if c.queues
    }


async def read_queue(broker: Broker, name: str) -> QueueDepth:
    found = await broker.inspect(name)
    return QueueDepth(name, *found) if found else QueueDepth(name, 0, 0, missing=True)


async def read_queues(
    db: Connection, broker: Broker, layout: Layout, consumer: str, tiers_ms: Iterable[int] = ()
) -> ConsumerQueues:
    # In the direction of the flow, so that a message that moves is seen twice and not missed.
    retries = [await read_queue(broker, layout.retry_queue(consumer, t)) for t in sorted(tiers_ms)]
    lanes = []
    for vip in (True, False):
        lane = await read_queue(broker, layout.lane(consumer, vip=vip))
        lanes.append(replace(lane, ready=await packs.events_in(db, consumer, vip, lane.ready)))
    return ConsumerQueues(lanes[0], lanes[1], retries)


async def read_outbox(db: Connection) -> Outbox:
    [(due, deferred, *ends)] = await fetch_by_index(db, _COUNT_OUTBOX, {"limit": EXACT_ROWS + 1})
    by_due = await _estimate_large(db, {True: due, False: deferred})
    return Outbox(by_due[True], by_due[False], max(due, deferred) > EXACT_ROWS, *ends)


async def _estimate_large(db: Connection, counts: dict[bool, int]) -> dict[bool, int]:
    """Replaces each count that was cut off above `EXACT_ROWS`."""
    if large := {key for key, count in counts.items() if count > EXACT_ROWS}:
        rows = await fetch(db, _ESTIMATE, [_SAMPLED_PAGES])
        return counts | {key: max(counts[key], guess) for key, guess in rows if key in large}
    return counts
