"""The writer of `limit_overrides`: the limits that an operator has set on a running system."""

from dataclasses import dataclass
from datetime import datetime

from fanline import Consumer
from fanline.limits import Rate
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import held

DROP_CONSUMER = "DELETE FROM fanline.limit_overrides WHERE consumer = %(name)s"
_SET = """
    INSERT INTO fanline.limit_overrides AS known
        (consumer, handler, value, rate, spacing, max_running, set_by)
    SELECT %(name)s, coalesce(handler, %(handler)s), %(value)s, %(rate)s,
           %(spacing)s::float * interval '1 second', %(max_running)s, %(by)s
    FROM (SELECT) one_row LEFT JOIN fanline.limit_overrides
      ON consumer = %(name)s AND handler = ANY(%(types)s) AND value = %(value)s
    ON CONFLICT (consumer, handler, value) DO UPDATE
    SET rate = coalesce(excluded.rate, known.rate),
        spacing = coalesce(excluded.spacing, known.spacing),
        max_running = coalesce(excluded.max_running, known.max_running),
        set_by = excluded.set_by, set_at = now()
"""
_RESET = f"{DROP_CONSUMER} AND handler = ANY(%(types)s) AND %(value)s IN ('', value)"
_HANDLERS = """
    SELECT handler FROM fanline.limit_overrides WHERE consumer = %(name)s UNION
    SELECT handler FROM fanline.gates
    WHERE consumer = %(name)s AND NOT for_key AND paused_until > now() ORDER BY 1
"""
_LIST = """
    SELECT value, rate, max_running, set_by, set_at FROM fanline.limit_overrides
    WHERE consumer = %s AND handler = ANY(%s) ORDER BY value
"""


@dataclass(frozen=True)
class Declared:
    """A handler's limits as its code has them. A list of them is `consumers.limits`."""

    handler: str
    event_types: list[str]
    """Sorted, so the first is the handler's `key`."""
    rate: str | None
    max_running: int | None
    has_per: bool

    @property
    def is_limited(self) -> bool:
        return bool(self.rate or self.max_running or self.has_per)


@dataclass(frozen=True)
class Override:
    per: str | None
    """None for all values."""
    rate: str | None
    max_running: int | None
    set_by: str
    set_at: datetime


def declared_by(consumer: Consumer) -> list[Declared]:
    return [
        Declared(
            handler.name,
            sorted(name for name, each in consumer.handlers.items() if each is handler),
            limit.rate.text if limit.rate else None,
            limit.max_running,
            limit.per is not None,
        )
        for handler in dict.fromkeys(consumer.handlers.values())
        if (limit := handler.limit)
    ]


async def handlers(db: Connection, consumer: str) -> list[str]:
    """The event types that have an override, or a pause."""
    return [event_type for (event_type,) in await fetch(db, _HANDLERS, {"name": consumer})]


async def of_handler(db: Connection, consumer: str, event_types: list[str]) -> list[Override]:
    rows = await fetch(db, _LIST, [consumer, event_types])
    return [Override(value or None, *rest) for value, *rest in rows]


async def change(
    db: Connection, gates: dict[str, object], rate: Rate | None, max_running: int | None, by: str
) -> None:
    """`gates` has the consumer's `name`, the `handler`, its `types`, and a `value` or ''."""
    limits = {"rate": rate and rate.text, "spacing": rate and rate.spacing}
    async with db.transaction():
        await db.execute(_SET, {**gates, **limits, "max_running": max_running, "by": by})
        await db.execute(held.OPEN_LIMIT, gates)


async def reset(db: Connection, gates: dict[str, object]) -> int:
    """Returns how many overrides and pauses it has ended."""
    async with db.transaction():
        removed = (await db.execute(_RESET, gates)).rowcount
        removed += (await db.execute(held.END_PAUSE, gates)).rowcount
        await db.execute(held.OPEN_LIMIT, gates)
    return removed
