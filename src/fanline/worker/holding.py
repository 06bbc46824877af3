"""Keeps one handler's backlog from holding up the others.

A lane is first in, first out, and its prefetch is shared. So when a slow or failing handler fills
it, that handler's events are written to `held` and acknowledged. They are published to the lane
again as it makes room.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

import msgspec
from msgspec.structs import replace

from fanline import Consumer
from fanline.amqp.publisher import Blocked, Message, Publisher
from fanline.errors import ServerAway
from fanline.handler import Handler
from fanline.lifecycle import wait_any
from fanline.retry_state import RETRY_STATE_HEADER, as_header, read_retry_state
from fanline.store import held
from fanline.topology.layout import Layout
from fanline.worker.batching import Waiting
from fanline.worker.delivery import BATCH_BYTES, Delivery, acknowledge
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.pools import Pools

_TICK_SECONDS = 1
_RELEASE_POLL_SECONDS = 0.02
# Holding is far quicker than this, so it adds little to the cost of a handler that is slower.
_QUICK_PER_TICK = 1000
_SLOW_TICKS = 2


@dataclass
class Backlog:
    """One handler's."""

    types: set[str] = field(default_factory=set)
    queues: list[Waiting] = field(default_factory=list)
    taken_by_last_tick: int = 0
    is_quick: bool = False
    clogged_ticks: int = 0
    next_release: tuple[float, int] = (0, 0)
    """It comes at this time, or when this many deliveries have arrived."""

    @property
    def taken(self) -> int:
        return sum(queue.taken for queue in self.queues)


class Holding:
    def __init__(
        self, consumer: Consumer, pools: Pools, publisher: Publisher, heartbeat: Heartbeat
    ) -> None:
        self.lane_is_full = asyncio.Event()
        self.backlogs: dict[Handler, Backlog] = defaultdict(Backlog)
        for event_type, handler in consumer.handlers.items():
            self.backlogs[handler].types.add(event_type)
        self._consumer = consumer.name
        self._pools = pools
        self._publisher = publisher
        self._heartbeat = heartbeat
        self._held_lately = False

    async def run(self, ending: asyncio.Event) -> None:
        """Raises `ServerAway`."""
        next_tick = time.monotonic() + _TICK_SECONDS
        while not ending.is_set():
            self.lane_is_full.clear()
            slow = [h for h, each in self.backlogs.items() if each.clogged_ticks >= _SLOW_TICKS]
            for handler in slow:
                await self._hold_surplus(handler)
            holders = [handler for handler in self.backlogs if self._held_types(handler)]
            for handler in holders:
                await self._release(handler)
            seconds = _RELEASE_POLL_SECONDS if holders else next_tick - time.monotonic()
            await wait_any(ending, *([self.lane_is_full] if slow else []), timeout=seconds)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._tick()

    def _tick(self) -> None:
        clogged, self._held_lately = self._held_lately, False
        for lane in self._heartbeat.lanes:
            # Jobs come by the vip lane alone.
            sharing = sum(lane.vip or handler.broadcast for handler in self.backlogs)
            clogged |= sharing > 1 and len(lane.unacked) >= 0.9 * lane.prefetch
        for each in self.backlogs.values():
            each.is_quick = each.taken - each.taken_by_last_tick >= _QUICK_PER_TICK
            each.taken_by_last_tick = each.taken
            each.clogged_ticks = each.clogged_ticks + 1 if clogged and not each.is_quick else 0

    def _share(self, handler: Handler) -> int:
        """How many of its deliveries may wait in a worker whose prefetch is short."""
        prefetch = self._heartbeat.lanes[0].prefetch
        return max(prefetch // (2 * len(self.backlogs)), min(handler.capacity, prefetch // 4), 1)

    def _held_types(self, handler: Handler) -> set[str]:
        return self.backlogs[handler].types & self._heartbeat.held_types

    async def _hold_surplus(self, handler: Handler) -> None:
        share, kept, has_held = self._share(handler), count(), bool(self._held_types(handler))

        def is_surplus(delivery: Delivery) -> bool:
            # A new event must not overtake those that are held already.
            return (has_held and delivery.state.due is None) or next(kept) >= share

        for queue in list(self.backlogs[handler].queues):
            if surplus := queue.remove(is_surplus):
                async with self._pools.connection() as db:
                    await held.add(db, self._consumer, [_row(delivery) for delivery in surplus])
                acknowledge(surplus, at_once=True)
                self._heartbeat.held_types.update(each.envelope.event_type for each in surplus)
                self._held_lately = True
                self.lane_is_full.set()  # More may have come meanwhile.

    async def _release(self, handler: Handler) -> None:
        backlog, now, share = self.backlogs[handler], time.monotonic(), self._share(handler)
        waiting = sum(map(len, backlog.queues))
        arrived, (patient_until, awaited) = backlog.taken + waiting, backlog.next_release
        if not backlog.is_quick:
            share = share - waiting if waiting <= share // 2 else 0
        # The last ones may still be on their way, or have gone to other workers.
        if not share or (now < patient_until and arrived < awaited):
            return
        types = self._held_types(handler)
        try:
            released = await self._publish_oldest(types, share)
        except Blocked:  # They stay held until the alarm ends.
            released = 0
        if not released:
            self._heartbeat.held_types -= types
        backlog.next_release = (now + _TICK_SECONDS / 4, arrived + released)

    async def _publish_oldest(self, types: set[str], limit: int) -> int:
        name, layout = self._consumer, Layout(self._pools.settings.prefix)
        async with self._pools.connection() as db, db.transaction():
            rows = await held.release(db, name, types, limit, BATCH_BYTES)
            messages, now = [], self._heartbeat.clock()
            for vip, headers, body in rows:
                headers[RETRY_STATE_HEADER] = as_header(replace(read_retry_state(headers), due=now))
                messages.append(Message("", layout.lane(name, vip=vip), body, headers))
            if not all(await self._publisher.publish(messages)):
                raise ServerAway(f"A queue of {name} is missing or full.")
        return len(rows)


def _row(delivery: Delivery) -> tuple[str, str, bool, str, bytes]:
    """It keeps the headers that PostgreSQL can read as JSON."""
    headers = delivery.headers_with(replace(delivery.state, suspect=delivery.suspect))
    plain = {k: v for k, v in headers.items() if not isinstance(v, bytes) and "\0" not in f"{k}{v}"}
    event_type, as_json = delivery.envelope.event_type, msgspec.json.encode(plain).decode()
    return delivery.event_id, event_type, delivery.lane.vip, as_json, delivery.body
