"""How much waits where: in the broker's queues, and in the outbox."""

from collections.abc import Iterable
from dataclasses import dataclass

from fanline.amqp.connection import Broker
from fanline.postgres.database import Connection
from fanline.topology.layout import Layout

EXACT_OUTBOX_ROWS = 50_000
_SAMPLED_PAGES = 1500

# The planner would count a large outbox whole, or trust statistics from when it was empty.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
_COUNT_OUTBOX = """
    SELECT (SELECT count(*) FROM (
                SELECT FROM fanline.outbox
                WHERE vip IN (true, false) AND available_at <= now() LIMIT %(limit)s) due),
           (SELECT count(*) FROM (
                SELECT FROM fanline.outbox
                WHERE vip IN (true, false) AND available_at > now() LIMIT %(limit)s) deferred),
           extract(epoch FROM now() - min(oldest))::float,
           extract(epoch FROM min(soonest) - now())::float
    FROM (VALUES (true), (false)) AS lane (is_vip), LATERAL (
        SELECT (SELECT min(available_at) FROM fanline.outbox
                WHERE vip = is_vip AND available_at <= now()) AS oldest,
               (SELECT min(available_at) FROM fanline.outbox
                WHERE vip = is_vip AND available_at > now()) AS soonest
    ) ends
"""
_OUTBOX_PAGES = "SELECT pg_relation_size('fanline.outbox') / current_setting('block_size')::int"
_SAMPLE_OUTBOX = """
    SELECT count(*) FILTER (WHERE available_at <= now()),
           count(*) FILTER (WHERE available_at > now())
    FROM fanline.outbox TABLESAMPLE SYSTEM (%s)
"""


@dataclass(frozen=True)
class Outbox:
    due: int
    deferred: int
    estimated: bool
    """Whether a count is above `EXACT_OUTBOX_ROWS`, and so comes from a sample."""
    age_seconds: float | None
    """How long the oldest due row has been due."""
    next_due_seconds: float | None


@dataclass(frozen=True)
class QueueDepth:
    name: str
    ready: int
    """Leaves out what has been delivered and not yet acknowledged."""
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


async def read_queue(broker: Broker, name: str) -> QueueDepth:
    found = await broker.inspect(name)
    return QueueDepth(name, *found) if found else QueueDepth(name, 0, 0, missing=True)


async def read_queues(
    broker: Broker, layout: Layout, consumer: str, tiers_ms: Iterable[int] = ()
) -> ConsumerQueues:
    # In the direction of the flow, so that a message that moves is seen twice and not missed.
    retries = [await read_queue(broker, layout.retry_queue(consumer, t)) for t in sorted(tiers_ms)]
    vip = await read_queue(broker, layout.lane(consumer, vip=True))
    normal = await read_queue(broker, layout.lane(consumer, vip=False))
    return ConsumerQueues(vip, normal, retries)


async def read_outbox(db: Connection) -> Outbox:
    async with db.transaction():
        await db.execute(_BY_INDEX, prepare=False)
        cursor = await db.execute(_COUNT_OUTBOX, {"limit": EXACT_OUTBOX_ROWS + 1}, prepare=False)
        [(due, deferred, age, next_due)] = await cursor.fetchall()
    counts = [due, deferred]
    if estimated := max(counts) > EXACT_OUTBOX_ROWS:
        [(pages,)] = await (await db.execute(_OUTBOX_PAGES)).fetchall()
        share = min(_SAMPLED_PAGES / max(pages, 1), 1)
        [sampled] = await (await db.execute(_SAMPLE_OUTBOX, [100 * share])).fetchall()
        counts = [
            max(counted, round(seen / share)) if counted > EXACT_OUTBOX_ROWS else counted
            for counted, seen in zip(counts, sampled, strict=True)
        ]
    return Outbox(counts[0], counts[1], estimated, age, next_due)
