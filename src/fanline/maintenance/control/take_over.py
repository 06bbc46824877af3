"""Hands the broker to a database that was restored or has moved. Every step can be repeated."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from psycopg.types.json import Jsonb

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.dead_letters.arrivals import arrival_of
from fanline.errors import FanlineError
from fanline.lifecycle import wait_any
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.topology import identity
from fanline.topology.layout import Layout

# AMQP cannot bound a prefetch in bytes, and an event's body can have 1 MB.
_PREFETCH = 250
_QUIET_SECONDS = 0.05

# The outbox has no index on event ids, so it is asked last and only about the rest.
_UNKNOWN = """
    SELECT queued FROM unnest(%s::text[]) queued
    WHERE NOT EXISTS (SELECT FROM fanline.event_log WHERE event_id = queued OFFSET 0)
"""
_UNSENT = "SELECT event_id FROM fanline.outbox WHERE event_id = ANY (%s::text[])"
_SET_ASIDE = """
    INSERT INTO fanline.orphans (queue, consumer, event_id, event_type, headers, body)
    VALUES (%s, %s, %s, %s, %s, %s)
"""
# The new generation voids the `processed:` keys in Redis.
_RESEND_ALL = """
    UPDATE fanline.consumers SET repair_until = clock_timestamp(), generation = generation + 1
    WHERE retired_at IS NULL
"""


@dataclass
class Messages:
    """What became of those that were in the queues."""

    kept: int = 0
    dropped: int = 0
    """The database has their events, and sends again those that it still owes."""
    set_aside: int = 0


@dataclass(frozen=True)
class _Message:
    tag: int
    key: str
    properties: Any
    body: bytes


async def at_stake(
    settings: Settings, db: Connection, app: Collection[Consumer], *, moved: bool
) -> int:
    """How many messages are in the queues. Raises if the take-over may not begin."""
    layout, waiting = Layout(settings.prefix), 0
    async with connected(settings) as broker:
        for queue in await _queues(settings, db, app):
            depth, consumers = await broker.inspect(queue) or (0, 0)
            if consumers:
                raise FanlineError(
                    f"A process still consumes {queue}. Stop all of fanline's processes that use "
                    "this broker, and try again."
                )
            waiting += depth
        if moved and await identity.lacks_history(db, broker, layout):
            raise FanlineError(
                "This database did not merely move: it is older than what the broker has seen. "
                "Leave out --moved."
            )
    return waiting


async def take_over(
    settings: Settings,
    db: Connection,
    app: Collection[Consumer],
    *,
    moved: bool,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> Messages:
    """Unless the database has only moved, it empties the queues, and the relay fills them anew."""
    layout, waiting = Layout(settings.prefix), await at_stake(settings, db, app, moved=moved)
    messages = Messages(kept=waiting if moved else 0)
    async with connected(settings) as broker:
        await identity.begin_take_over(db, broker, layout)
        if not moved:
            await db.execute(_RESEND_ALL)  # In case this is interrupted, and ended with --moved.
            for queue in await _queues(settings, db, app):
                await _empty(db, broker, layout, queue, messages, lambda n: report(n, waiting))
            await db.execute(_RESEND_ALL)
    await identity.end_take_over(db)
    return messages


async def _queues(settings: Settings, db: Connection, app: Collection[Consumer]) -> list[str]:
    """In the order in which a message travels. The app's consumers may be newer than the dump."""
    layout = Layout(settings.prefix)
    consumers = registry.combined(await registry.active(db), app, settings.default_retry)
    queues = [queue for part in layout.parts(consumers) for queue in part.queues]
    names = [queue.name for queue in reversed(queues) if queue.name != layout.undecodable]
    return [each for name in names for each in (layout.holding(name).name, name)]


async def _empty(
    db: Connection,
    broker: Broker,
    layout: Layout,
    queue: str,
    messages: Messages,
    report: Callable[[int], None],
) -> None:
    if await broker.inspect(queue) is None:
        return
    arrivals, arrived = deque[_Message](), asyncio.Event()

    def on_message(_: object, method: Any, properties: Any, body: bytes) -> None:
        arrivals.append(_Message(method.delivery_tag, method.routing_key, properties, body))
        arrived.set()

    channel = await broker.channel()
    await channel.call(channel.raw.basic_qos, prefetch_count=_PREFETCH)
    # A queue that is still recovering reports no messages, but makes a consumer wait.
    reply = await channel.call(channel.raw.basic_consume, queue, on_message)
    # Other publishers may go on, so it takes no more than was there.
    left = (await broker.inspect(queue) or (0, 0))[0] + _PREFETCH
    while left > 0:
        await wait_any(arrived, timeout=_QUIET_SECONDS)
        if not arrivals and not (await broker.inspect(queue) or (0, 0))[0] and not arrivals:
            break
        arrived.clear()
        if batch := [arrivals.popleft() for _ in range(len(arrivals))]:
            orphans = await _set_aside(db, layout, queue, batch)
            messages.set_aside += orphans
            messages.dropped += len(batch) - orphans
            left -= len(batch)
            report(messages.dropped + messages.set_aside)
        if not channel.raw.is_open:
            raise await channel.ended
        if batch:
            channel.raw.basic_ack(batch[-1].tag, multiple=True)
    # The reply proves that the broker has processed the acknowledgements before it.
    await channel.call(channel.raw.basic_cancel, reply.consumer_tag)
    channel.close()


async def _set_aside(db: Connection, layout: Layout, queue: str, batch: list[_Message]) -> int:
    """Stores those of which the database knows nothing, and returns how many."""
    read = [(arrival_of(layout, each.key, each.properties, each.body), each.body) for each in batch]
    ids = [arrival.event_id for arrival, _ in read if arrival.event_id]
    unknown = {event_id for (event_id,) in await (await db.execute(_UNKNOWN, [ids])).fetchall()}
    if unknown:
        unsent = await (await db.execute(_UNSENT, [list(unknown)])).fetchall()
        unknown -= {event_id for (event_id,) in unsent}
    owner = layout.owner(queue.removesuffix(".migrating"))
    rows = [
        (queue, owner[0] if owner else a.consumer, a.event_id, a.event_type, Jsonb(a.headers), body)
        for a, body in read
        if a.event_id is None or a.event_id in unknown
    ]
    async with db.transaction():
        await db.cursor().executemany(_SET_ASIDE, rows)
    return len(rows)
