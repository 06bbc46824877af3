"""The consumers and their subscriptions, kept in PostgreSQL so that no command needs their code.

Registering only ever adds. An older worker that starts during a rolling upgrade therefore cannot
take away a type or a delay that a newer one has.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fanline import Consumer
from fanline.postgres.database import Connection
from fanline.retry import Retry
from fanline.topology.layout import Layout, Part
from fanline.topology.unsubscribed import hand_to_first_subscribers


@dataclass(frozen=True)
class Registration:
    name: str
    tiers_ms: frozenset[int]
    """The retry delays whose queues have been declared."""
    broadcast: bool
    """Whether it gets a copy of every event that has no target."""

    def part(self, layout: Layout) -> Part:
        return layout.of(self.name, self.tiers_ms, broadcast=self.broadcast)


_REGISTER = """
    INSERT INTO fanline.consumers AS known (name, retry_tiers_ms, importance, broadcast)
    VALUES (%(name)s, '{}', %(importance)s, %(broadcast)s)
    ON CONFLICT (name) DO UPDATE
    SET importance = excluded.importance,
        broadcast = known.broadcast OR excluded.broadcast,
        -- It is subscribed a moment before it is bound.
        repair_until = CASE WHEN excluded.broadcast AND NOT known.broadcast THEN 'infinity'
                            ELSE known.repair_until END,
        retired_at = CASE WHEN NOT %(revive)s THEN known.retired_at END
    RETURNING retired_at IS NULL
"""
_SUBSCRIBE = """
    INSERT INTO fanline.subscriptions (consumer, event_type)
    SELECT %s, unnest(%s::text[]) ON CONFLICT DO NOTHING
"""
_ADD_TIERS = """
    UPDATE fanline.consumers
    SET retry_tiers_ms = ARRAY(SELECT DISTINCT unnest(retry_tiers_ms || %(tiers)s::bigint[]))
    WHERE name = %(name)s AND NOT retry_tiers_ms @> %(tiers)s::bigint[]
"""
_ACTIVE = """
    SELECT name, retry_tiers_ms, broadcast FROM fanline.consumers
    WHERE retired_at IS NULL ORDER BY name
"""
_RETIRED = "SELECT name FROM fanline.consumers WHERE retired_at IS NOT NULL"
_SUBSCRIPTIONS = """
    SELECT consumer, array_agg(event_type) FROM fanline.subscriptions GROUP BY consumer
"""
_BEGIN_REPAIR = "UPDATE fanline.consumers SET repair_until = 'infinity' WHERE name = %s"
_UNBOUNDED_REPAIRS = """
    SELECT FROM fanline.consumers WHERE repair_until = 'infinity' AND retired_at IS NULL
"""
_BOUND_REPAIR = """
    UPDATE fanline.consumers SET repair_until = clock_timestamp()
    WHERE name = %s AND (%s OR repair_until = 'infinity')
"""


async def register(db: Connection, consumers: Iterable[Consumer], *, revive: bool) -> None:
    """All at once, so that no event is published when only some of them are subscribed."""
    async with db.transaction():
        for consumer in sorted(consumers, key=lambda consumer: consumer.name):
            row = {
                "name": consumer.name,
                "importance": consumer.importance,
                "broadcast": any(handler.broadcast for handler in consumer.handlers.values()),
                "revive": revive,
            }
            if await (await db.execute(_REGISTER, row)).fetchone() == (True,):
                await db.execute(_SUBSCRIBE, [consumer.name, sorted(consumer.handlers)])
    await hand_to_first_subscribers(db)


async def active(db: Connection) -> list[Registration]:
    """The consumers that are not retired."""
    rows = await (await db.execute(_ACTIVE)).fetchall()
    return [Registration(name, frozenset(tiers), broadcast) for name, tiers, broadcast in rows]


async def retired(db: Connection) -> set[str]:
    return {name for (name,) in await (await db.execute(_RETIRED)).fetchall()}


async def subscriptions(db: Connection) -> dict[str, set[str]]:
    """Each consumer's event types."""
    rows = await (await db.execute(_SUBSCRIPTIONS)).fetchall()
    return {consumer: set(event_types) for consumer, event_types in rows}


def parts(layout: Layout, consumers: Iterable[Registration]) -> list[Part]:
    """What all share, and then each consumer's own."""
    return [layout.shared(), *(consumer.part(layout) for consumer in consumers)]


def combined(
    registered: Iterable[Registration], app: Iterable[Consumer], default: Retry
) -> list[Registration]:
    """What would be registered once the app's consumers were declared."""
    merged = {known.name: known for known in registered}
    for consumer in app:
        known = merged.get(consumer.name, Registration(consumer.name, frozenset(), False))
        merged[consumer.name] = Registration(
            consumer.name,
            known.tiers_ms.union(consumer.retry_tiers_ms(default)),
            known.broadcast or any(handler.broadcast for handler in consumer.handlers.values()),
        )
    return [merged[name] for name in sorted(merged)]


async def add_tiers(db: Connection, consumer: str, tiers_ms: Iterable[int]) -> None:
    await db.execute(_ADD_TIERS, {"name": consumer, "tiers": sorted(tiers_ms)})


async def begin_repair(db: Connection, consumer: str) -> None:
    """Before declaring what was missing, so that a crash cannot hide that it was."""
    await db.execute(_BEGIN_REPAIR, [consumer])


async def is_declaring(db: Connection) -> bool:
    """Whether somebody has begun a repair and not bounded it, perhaps because of a crash."""
    return bool((await db.execute(_UNBOUNDED_REPAIRS)).rowcount)


async def bound_repair(db: Connection, consumer: str, *, begun_here: bool) -> None:
    """After declaring: what is published from now on is safe, and the relay resends the rest."""
    await db.execute(_BOUND_REPAIR, [consumer, begun_here])
