"""Keeps one handler's backlog from holding up the others.

A lane is first in, first out, and its prefetch is shared. So when a slow or failing handler fills
it, that handler's events are written to `held` and acknowledged. They are published to the lane
again as it makes room.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import count

import msgspec
from msgspec.structs import replace

from fanline.amqp.publisher import Blocked, Message
from fanline.errors import ServerAway
from fanline.handler import Handler
from fanline.lifecycle import wait_any
from fanline.retry_state import JOURNEY_HEADER, as_header, read_journey
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery
from fanline.worker.feeder import Feeder
from fanline.worker.lane import Lane
from fanline.worker.settle import acknowledge
from fanline.worker.waiting import BATCH_BYTES

_TICK_SECONDS = 1
_RELEASE_POLL_SECONDS = 0.02
# Holding is far quicker than this, so it adds little to the cost of a handler that is slower.
_QUICK_PER_TICK = 1000
_SLOW_TICKS = 2

_HOLD = """
    INSERT INTO fanline.held (consumer, event_id, event_type, vip, headers, body)
    SELECT %s, * FROM unnest(
        %b::text[], %b::text[], %b::boolean[], %b::text[]::json[], %b::bytea[])
    ON CONFLICT DO NOTHING
"""
# By index, whatever the statistics say. The timeout frees the rows of a frozen worker.
_BEGIN_RELEASE = """
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = '45s'
"""
_RELEASE = """
    WITH oldest AS (
        SELECT place, sum(size) OVER (ORDER BY vip DESC, id) - size AS bytes_before
        FROM unnest(%(types)s::text[]) AS of_type, (VALUES (true), (false)) AS lane (is_vip),
        LATERAL (
            SELECT ctid AS place, id, vip, octet_length(body) AS size FROM fanline.held
            WHERE consumer = %(consumer)s AND event_type = of_type AND vip = is_vip
            ORDER BY id LIMIT %(limit)s FOR UPDATE SKIP LOCKED
        ) locked
        ORDER BY vip DESC, id LIMIT %(limit)s
    ), released AS (
        DELETE FROM fanline.held
        WHERE ctid = ANY(ARRAY(SELECT place FROM oldest WHERE bytes_before < %(bytes)s))
        RETURNING *
    ), awaited AS (
        INSERT INTO fanline.expected (consumer, event_id, vip, due_at, journey)
        SELECT DISTINCT ON (event_id) consumer, event_id, vip, now(), headers ->> %(journey)s
        FROM released ORDER BY event_id
        ON CONFLICT (consumer, event_id) DO UPDATE
        SET vip = excluded.vip, due_at = excluded.due_at, journey = excluded.journey
    )
    SELECT vip, headers, body FROM released ORDER BY id
"""


class Holding:
    def __init__(
        self, context: Context, lanes: Sequence[Lane], feeders: Collection[Feeder]
    ) -> None:
        """Both collections are the session's own, and grow."""
        self.lane_is_full = asyncio.Event()
        self._context = context
        self._lanes = lanes
        self._feeders = feeders
        self._types: dict[Handler, set[str]] = {}
        for event_type, handler in context.consumer.handlers.items():
            self._types.setdefault(handler, set()).add(event_type)
        self._taken: Counter[Handler] = Counter()
        """By the end of the last tick."""
        self._quick: set[Handler] = set()
        self._clogged_ticks: Counter[Handler] = Counter()
        self._held_lately = False
        self._next_release: dict[Handler, tuple[float, int]] = {}

    async def run(self, ending: asyncio.Event) -> None:
        """Raises `ServerAway`."""
        next_tick = time.monotonic() + _TICK_SECONDS
        while not ending.is_set():
            self.lane_is_full.clear()
            slow = [each for each, ticks in self._clogged_ticks.items() if ticks >= _SLOW_TICKS]
            for handler in slow:
                await self._hold_surplus(handler)
            holders = [handler for handler in self._types if self._held_types(handler)]
            for handler in holders:
                await self._release(handler)
            seconds = _RELEASE_POLL_SECONDS if holders else next_tick - time.monotonic()
            await wait_any(ending, *([self.lane_is_full] if slow else []), timeout=seconds)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._tick()

    def _tick(self) -> None:
        clogged = self._held_lately or any(map(self._is_clogged, self._lanes))
        self._held_lately = False
        for handler in self._types:
            taken, before = self._taken_by(handler), self._taken[handler]
            self._taken[handler] = taken
            is_quick = taken - before >= _QUICK_PER_TICK
            (self._quick.add if is_quick else self._quick.discard)(handler)
            ticks = self._clogged_ticks[handler] + 1
            self._clogged_ticks[handler] = ticks if clogged and not is_quick else 0

    def _is_clogged(self, lane: Lane) -> bool:
        """Jobs come by the vip lane alone."""
        sharing = sum(lane.vip or handler.broadcast for handler in self._types)
        return sharing > 1 and len(lane.unacked) >= 0.9 * lane.prefetch

    def _share(self, handler: Handler) -> int:
        """How many of its deliveries may wait in a worker whose prefetch is short."""
        prefetch = self._lanes[0].prefetch
        return max(prefetch // (2 * len(self._types)), min(handler.capacity, prefetch // 4), 1)

    async def _hold_surplus(self, handler: Handler) -> None:
        share, kept = self._share(handler), count()
        has_held = bool(self._held_types(handler))

        def is_surplus(delivery: Delivery) -> bool:
            # A new event must not overtake those that are held already.
            return (has_held and delivery.journey.due is None) or next(kept) >= share

        for feeder in self._feeders_of(handler):
            if surplus := feeder.waiting.remove(is_surplus):
                await self._hold(surplus)
                self.lane_is_full.set()  # More may have come meanwhile.

    async def _hold(self, deliveries: list[Delivery]) -> None:
        context = self._context
        columns = [
            (each.event_id, each.envelope.event_type, each.lane.vip, _stored(each), each.body)
            for each in deliveries
        ]
        async with context.connection() as db:
            await db.execute(_HOLD, [context.consumer.name, *map(list, zip(*columns, strict=True))])
        acknowledge(deliveries, at_once=True)
        context.heartbeat.held_types.update(each.envelope.event_type for each in deliveries)
        self._held_lately = True

    async def _release(self, handler: Handler) -> None:
        context, now, share = self._context, time.monotonic(), self._share(handler)
        waiting = sum(len(feeder.waiting) for feeder in self._feeders_of(handler))
        arrived = self._taken_by(handler) + waiting
        patient_until, awaited = self._next_release.get(handler, (0, 0))
        # The last ones may still be on their way, or have gone to other workers.
        if now < patient_until and arrived < awaited:
            return
        if handler not in self._quick:
            share = share - waiting if waiting <= share // 2 else 0
        if not share:
            return
        types = self._held_types(handler)
        try:
            released = await self._publish_oldest(types, share)
        except Blocked:  # They stay held until the alarm ends.
            released = 0
        if not released:
            context.heartbeat.held_types -= types
        self._next_release[handler] = (now + _TICK_SECONDS / 4, arrived + released)

    async def _publish_oldest(self, types: set[str], limit: int) -> int:
        context = self._context
        where = {"consumer": context.consumer.name, "types": list(types), "limit": limit}
        where |= {"bytes": BATCH_BYTES, "journey": JOURNEY_HEADER}
        async with context.connection() as db, db.transaction():
            await db.execute(_BEGIN_RELEASE, prepare=False)
            rows = await (await db.execute(_RELEASE, where, binary=True)).fetchall()
            messages, now = [], context.heartbeat.clock()
            for vip, headers, body in rows:
                headers[JOURNEY_HEADER] = as_header(replace(read_journey(headers), due=now))
                queue = context.layout.lane(context.consumer.name, vip=vip)
                messages.append(Message("", queue, body, headers))
            if not all(await context.publisher.publish(messages)):
                raise ServerAway(f"A queue of {context.consumer.name} is missing or full.")
        return len(rows)

    def _held_types(self, handler: Handler) -> set[str]:
        return self._types[handler] & self._context.heartbeat.held_types

    def _feeders_of(self, handler: Handler) -> list[Feeder]:
        return [feeder for feeder in self._feeders if feeder.handler is handler]

    def _taken_by(self, handler: Handler) -> int:
        return sum(feeder.waiting.taken for feeder in self._feeders_of(handler))


def _stored(delivery: Delivery) -> str:
    """Its headers, as far as PostgreSQL can read them as JSON."""
    headers = delivery.headers_with(replace(delivery.journey, suspect=delivery.suspect))
    plain = {
        name: value
        for name, value in headers.items()
        if not isinstance(value, bytes) and "\0" not in f"{name}{value}"
    }
    return msgspec.json.encode(plain).decode()
