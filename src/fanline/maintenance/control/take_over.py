"""Hands the broker to a database that was restored or has moved. Every step can be repeated."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from psycopg.types.json import Jsonb

from fanline import Consumer, packs
from fanline.amqp.connection import Broker, connected
from fanline.amqp.subscription import Received, subscribed
from fanline.dead_letters.arrivals import arrival_of
from fanline.errors import FanlineError
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.settings import Settings
from fanline.store import consumers, installation, orphans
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


@dataclass
class Messages:
    """What became of those that were in the queues."""

    kept: int = 0
    dropped: int = 0
    """The database has their events, and sends again those that it still owes."""
    set_aside: int = 0


async def at_stake(
    settings: Settings, db: Connection, app: Collection[Consumer], *, moved: bool
) -> int:
    """How many messages are in the queues. Raises if the take-over may not begin."""
    layout, waiting = Layout(settings.prefix), 0
    async with connected(settings) as broker:
        for queue in await _queues(settings, db, app):
            depth, readers = await broker.inspect(queue) or (0, 0)
            if readers:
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
            await consumers.resend_all(db)  # In case this is interrupted, and ended with --moved.
            for queue in await _queues(settings, db, app):
                if await broker.inspect(queue) is not None:
                    await _empty(db, broker, layout, queue, messages, lambda n: report(n, waiting))
            await consumers.resend_all(db)
    await installation.set_taking_over(db, False)
    return messages


async def _queues(settings: Settings, db: Connection, app: Collection[Consumer]) -> list[str]:
    """In the order in which a message travels. The app's consumers may be newer than the dump."""
    layout = Layout(settings.prefix)
    wanted = consumers.combined(await consumers.active(db), app, settings.default_retry)
    queues = [queue for part in layout.parts(wanted) for queue in part.queues]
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
    # A queue that is still recovering reports no messages, but makes a consumer wait.
    async with subscribed(broker, queue, prefetch=_PREFETCH) as source:
        # Other publishers may go on, so it takes no more than was there.
        left, received = (await source.inspect())[0] + _PREFETCH, source.received
        while left > 0:
            if await source.wait(_QUIET_SECONDS):
                batch = [received.popleft() for _ in range(len(received))]
                events = [each for message in batch for each in packs.unpacked(message)]
                unknown = await _set_aside(db, layout, queue, events)
                messages.set_aside += unknown
                messages.dropped += len(events) - unknown
                left -= len(batch)
                report(messages.dropped + messages.set_aside)
                source.ack(batch[-1].tag, multiple=True)
            elif not (await source.inspect())[0] and not received:
                return


async def _set_aside(db: Connection, layout: Layout, queue: str, batch: list[Received]) -> int:
    """Stores those of which the database knows nothing, and returns how many."""
    read = [(arrival_of(layout, each.key, each.properties, each.body), each.body) for each in batch]
    ids = [arrival.event_id for arrival, _ in read if arrival.event_id]
    unknown = {event_id for (event_id,) in await fetch(db, _UNKNOWN, [ids])}
    if unknown:
        unsent = await fetch(db, _UNSENT, [list(unknown)])
        unknown -= {event_id for (event_id,) in unsent}
    owner = layout.owner(queue.removesuffix(".migrating"))
    rows = [
        (queue, owner[0] if owner else a.consumer, a.event_id, a.event_type, Jsonb(a.headers), body)
        for a, body in read
        if a.event_id is None or a.event_id in unknown
    ]
    await orphans.insert(db, rows)
    return len(rows)
