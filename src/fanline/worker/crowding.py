"""Keeps one handler's backlog from holding up the others.

A lane is first in, first out, and its prefetch is shared. So when a slow or failing handler fills
it, that handler's events are held, and taken back as it makes room.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from fanline import Consumer
from fanline.handler import Handler
from fanline.lifecycle import wait_any
from fanline.worker.batching import Waiting
from fanline.worker.delivery import Delivery, Held, acknowledge
from fanline.worker.heartbeat import Heartbeat
from fanline.worker.holding import Holding

_TICK_SECONDS, _IDLE_TICK_SECONDS = 1, 10
# Holding is far quicker than this, so it adds little to the cost of a handler that is slower.
_QUICK_PER_TICK = 1000
_SLOW_TICKS = 2


@dataclass
class Backlog:
    """One handler's."""

    queues: list[Waiting] = field(default_factory=list)
    taken_by_last_tick: int = 0
    clogged_ticks: int = 0


class Crowding:
    def __init__(self, consumer: Consumer, holding: Holding, heartbeat: Heartbeat) -> None:
        self.lane_is_full = asyncio.Event()
        self.backlogs: dict[Handler, Backlog] = defaultdict(Backlog)
        self._handlers = set(consumer.handlers.values())
        self._holding = holding
        self._heartbeat = heartbeat
        self._held_lately = False

    async def run(self, ending: asyncio.Event) -> None:
        next_tick = time.monotonic() + _TICK_SECONDS
        while not ending.is_set():
            self.lane_is_full.clear()
            if self._is_idle():
                await wait_any(ending, self.lane_is_full, timeout=_IDLE_TICK_SECONDS)
                next_tick = time.monotonic() + _TICK_SECONDS * self.lane_is_full.is_set()
            slow = [h for h, each in self.backlogs.items() if each.clogged_ticks >= _SLOW_TICKS]
            for handler in slow:
                await self._hold_surplus(handler)
            seconds = next_tick - time.monotonic()
            await wait_any(ending, *([self.lane_is_full] if slow else []), timeout=seconds)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._tick()

    def _is_idle(self) -> bool:
        in_hand = any(lane.unacked for lane in self._heartbeat.lanes)
        return not (in_hand or any(each.clogged_ticks for each in self.backlogs.values()))

    def _tick(self) -> None:
        clogged, self._held_lately = self._held_lately, False
        for lane in self._heartbeat.lanes:
            # Jobs come by the vip lane alone.
            sharing = sum(lane.vip or handler.broadcast for handler in self._handlers)
            clogged |= sharing > 1 and len(lane.unacked) >= 0.9 * lane.prefetch
        for each in self.backlogs.values():
            taken = sum(queue.taken for queue in each.queues)
            is_quick = taken - each.taken_by_last_tick >= _QUICK_PER_TICK
            each.taken_by_last_tick = taken
            each.clogged_ticks = each.clogged_ticks + 1 if clogged and not is_quick else 0

    def _share(self, handler: Handler) -> int:
        """How many of its deliveries may wait in a worker whose prefetch is short."""
        room = self._heartbeat.lanes[0].room
        return max(room // (2 * len(self._handlers)), min(handler.capacity, room // 4), 1)

    async def _hold_surplus(self, handler: Handler) -> None:
        share, kept, has_held = self._share(handler), count(), self._holding.has_backlog(handler)

        def is_surplus(delivery: Delivery) -> bool:
            # A new event must not overtake those that are held already.
            return not delivery.claim and (has_held or next(kept) >= share)

        for queue in list(self.backlogs[handler].queues):
            if surplus := queue.remove(is_surplus):
                stored = await self._holding.hold([Held(each, False, "") for each in surplus])
                acknowledge(stored, at_once=True)
                self._held_lately = True
                self.lane_is_full.set()  # More may have come meanwhile.
