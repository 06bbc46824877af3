"""Ends a consumer, or one of its subscriptions."""

import asyncio

from fanline.amqp.connection import Broker, connected
from fanline.errors import FanlineError
from fanline.event import FROM
from fanline.maintenance.control.consumers import workers_stopped
from fanline.maintenance.monitoring.consumers import ConsumerState, find_consumer
from fanline.maintenance.monitoring.depths import read_queues
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import (
    breakers,
    consumers,
    expected,
    held,
    limit_overrides,
    outbox,
    packs,
    places,
    rewinds,
    watermarks,
)
from fanline.store.event_log import linear_snapshot
from fanline.text import one_line
from fanline.topology import identity
from fanline.topology.declare import missing
from fanline.topology.layout import Layout

_RECHECK_SECONDS = 2

_UNHANDLED = """
    SELECT count(DISTINCT event_id), count(*) FILTER (WHERE is_held) FROM (
        SELECT event_id, event_type, false AS is_held FROM fanline.outstanding(%(name)s)
        UNION ALL
        SELECT event_id, event_type, false FROM fanline.outbox WHERE target = %(name)s
        UNION ALL
        SELECT event_id, event_type, true FROM fanline.held WHERE consumer = %(name)s
    ) waiting
    WHERE event_type = coalesce(%(type)s, event_type)
"""


class HasBacklog(FanlineError):
    """Retiring would drop events, and the caller has not agreed to that."""


async def backlog_at_stake(
    settings: Settings, db: Connection, name: str, event_type: str | None = None
) -> int:
    """How many events `retire` would leave unhandled."""
    consumer = await find_consumer(db, name, retired=event_type is None)
    if event_type is not None:
        event_type = subscribed_type(consumer, event_type)
    async with linear_snapshot(db):
        cursor = await db.execute(_UNHANDLED, {"name": name, "type": event_type}, prepare=False)
    [(unhandled, held_events)] = await cursor.fetchall()
    if event_type is not None:
        return int(unhandled)
    async with connected(settings) as broker:  # Other publishers' events are not in the log.
        queues = await read_queues(
            db, broker, Layout(settings.prefix), name, consumer.retry_tiers_ms
        )
    return int(max(unhandled, queues.backlog + queues.retrying + held_events))


async def retire(
    settings: Settings,
    db: Connection,
    name: str,
    event_type: str | None = None,
    *,
    drop_backlog: bool = False,
) -> int:
    """Returns the backlog that it dropped. If it was interrupted, call it again."""
    backlog = await backlog_at_stake(settings, db, name, event_type)
    if backlog and not drop_backlog:
        raise HasBacklog(
            f"The consumer {name} has {backlog:,} events waiting. Let it finish them, or confirm "
            "that they are to be dropped."
        )
    if event_type is not None:
        event_type = subscribed_type(await find_consumer(db, name), event_type)
        async with db.transaction():
            await consumers.unsubscribe(db, name, event_type)
            for statement in (
                held.LOCK_GATES,
                held.DROP_TYPE,
                held.RECOUNT,
                outbox.DELETE_FOR_TARGET,
            ):
                await db.execute(statement, {"name": name, "type": event_type})
        return backlog
    layout = Layout(settings.prefix)
    async with connected(settings) as broker:
        await identity.check(db, broker, layout)
        async with db.transaction():
            await rewinds.abandon(db, name)
            await consumers.retire(db, name)
        await workers_stopped(settings, db, name)
        await remove_from_broker(db, broker, layout, name)
    # Last, since a stopping worker may still add rows.
    for table in (held, packs, places, limit_overrides, expected, breakers, watermarks):
        await db.execute(table.DROP_CONSUMER, {"name": name})
    return backlog


def subscribed_type(consumer: ConsumerState, given: str) -> str:
    """As it is stored. Its source may be left out, if the consumer has the type from only one."""
    sourced = [each for each in consumer.event_types if each.startswith(given + FROM)]
    if given in consumer.event_types or len(sourced) == 1:
        return given if given in consumer.event_types else sourced[0]
    problem = "has several sources of" if sourced else "is not subscribed to"
    raise FanlineError(
        f"The consumer {consumer.name} {problem} {one_line(given, 80)!r}. Its types are: "
        f"{', '.join(consumer.event_types) or 'none'}."
    )


async def remove_from_broker(db: Connection, broker: Broker, layout: Layout, name: str) -> None:
    """A relay that listed the consumers just before the retirement declares this one once more."""
    while (consumer := await find_consumer(db, name, retired=True)).state == "retired":
        part = layout.of(name, consumer.retry_tiers_ms)
        if len(await missing(broker, part)) == len(part.entities):
            return
        # Exchanges first, so that nothing more comes in.
        for entity in (*reversed(part.exchanges), *reversed(part.queues)):
            await broker.delete(entity)
        await asyncio.sleep(_RECHECK_SECONDS)
    raise FanlineError(f"The consumer {name} was declared again meanwhile. Retire it once more.")
