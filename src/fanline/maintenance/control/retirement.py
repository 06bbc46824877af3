"""Ends a consumer, or one of its subscriptions."""

import asyncio

from fanline.amqp.connection import Broker, connected
from fanline.errors import FanlineError
from fanline.maintenance.accounting.outstanding import linear_snapshot
from fanline.maintenance.control.consumers import STOP_SECONDS, workers_stopped
from fanline.maintenance.monitoring.consumers import ConsumerState, find_consumer
from fanline.maintenance.monitoring.depths import read_queues
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.text import one_line
from fanline.topology import identity
from fanline.topology.declare import missing
from fanline.topology.layout import Layout, Part

_QUIET_SECONDS = 2

_UNHANDLED = """
    SELECT count(DISTINCT event_id) FROM (
        SELECT event_id, event_type FROM fanline.outstanding(%(name)s)
        UNION ALL
        SELECT event_id, event_type FROM fanline.outbox WHERE target = %(name)s
        UNION ALL
        SELECT event_id, event_type FROM fanline.held WHERE consumer = %(name)s
    ) waiting
    WHERE event_type = coalesce(%(type)s, event_type)
"""
_RETIRE = """
    WITH unsubscribed AS (DELETE FROM fanline.subscriptions WHERE consumer = %(name)s),
         abandoned AS (DELETE FROM fanline.rewinds WHERE consumer = %(name)s)
    UPDATE fanline.consumers
    SET retired_at = coalesce(retired_at, now()), paused_at = NULL, paused_by = NULL,
        breaker_open_until = NULL, breaker_opened_at = NULL
    WHERE name = %(name)s
"""
_UNSUBSCRIBE = """
    WITH dropped AS (DELETE FROM fanline.held WHERE consumer = %(name)s AND event_type = %(type)s),
         unsent AS (DELETE FROM fanline.outbox WHERE target = %(name)s AND event_type = %(type)s)
    DELETE FROM fanline.subscriptions WHERE consumer = %(name)s AND event_type = %(type)s
"""
_HELD = "SELECT count(*) FROM fanline.held WHERE consumer = %s"
_FORGET = """
    WITH held AS (DELETE FROM fanline.held WHERE consumer = %(name)s),
         expected AS (DELETE FROM fanline.expected WHERE consumer = %(name)s),
         breakers AS (DELETE FROM fanline.breakers WHERE consumer = %(name)s)
    DELETE FROM fanline.watermarks WHERE consumer = %(name)s
"""


class HasBacklog(FanlineError):
    """Retiring would drop events, and the caller has not agreed to that."""


async def backlog_at_stake(
    settings: Settings, db: Connection, name: str, event_type: str | None = None
) -> int:
    """How many events `retire` would leave unhandled."""
    consumer = await find_consumer(db, name, retired=event_type is None)
    if event_type is not None:
        require_subscribed(consumer, event_type)
    async with linear_snapshot(db):
        cursor = await db.execute(_UNHANDLED, {"name": name, "type": event_type}, prepare=False)
    [(unhandled,)] = await cursor.fetchall()
    if event_type is not None:
        return int(unhandled)
    async with connected(settings) as broker:  # Other publishers' events are not in the log.
        queues = await read_queues(broker, Layout(settings.prefix), name, consumer.retry_tiers_ms)
    [(held,)] = await (await db.execute(_HELD, [name])).fetchall()
    return int(max(unhandled, queues.backlog + queues.retrying + held))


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
        await db.execute(_UNSUBSCRIBE, {"name": name, "type": event_type})
        return backlog
    async with connected(settings) as broker:
        await identity.check(db, broker, Layout(settings.prefix))
        await db.execute(_RETIRE, {"name": name})
        await workers_stopped(settings, db, name, STOP_SECONDS)
        await _remove_for_good(db, broker, Layout(settings.prefix), name)
    await db.execute(_FORGET, {"name": name})  # Last, since a stopping worker may still add rows.
    return backlog


def require_subscribed(consumer: ConsumerState, event_type: str) -> None:
    if event_type not in consumer.event_types:
        raise FanlineError(
            f"The consumer {consumer.name} is not subscribed to {one_line(event_type, 80)!r}. Its "
            f"types are: {', '.join(consumer.event_types) or 'none'}."
        )


async def _remove_for_good(db: Connection, broker: Broker, layout: Layout, name: str) -> None:
    """A relay that listed the consumers just before the retirement declares this one once more."""
    while (consumer := await find_consumer(db, name, retired=True)).state == "retired":
        part = layout.of(name, consumer.retry_tiers_ms)
        if len(await missing(broker, part)) == len(part.exchanges) + len(part.queues):
            return
        await _remove(broker, part)
        await asyncio.sleep(_QUIET_SECONDS)
    raise FanlineError(f"The consumer {name} was declared again meanwhile. Retire it once more.")


async def _remove(broker: Broker, part: Part) -> None:
    # Exchanges first, so that nothing more comes in.
    for exchange in reversed(part.exchanges):
        await broker.call("exchange_delete", exchange.name)
    for queue in reversed(part.queues):
        await broker.call("queue_delete", queue.name)
