"""A worker's subscription to one of its consumer's two queues, and its acknowledgements."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, takewhile

from fanline.amqp.subscription import Subscription
from fanline.amqp.throttle import Throttle
from fanline.amqp.transport import Channel
from fanline.errors import FanlineError
from fanline.store.workers import Arrival, LaneReport
from fanline.worker.spool import MEMORY_BYTES

_DELAY_SECONDS = 0.25
_ARRIVALS_KEPT = 50
_DEPTHS_KEPT = 100
_FIRST_PREFETCH, _LEAST_PREFETCH = 8, 4


@dataclass
class _Pack:
    id: int
    event_ids: list[str]
    unsettled: int
    is_returning: bool = False


class Lane(Subscription):
    """One frame acknowledges an unbroken run of tags, at a fraction of the cost of each alone.

    So the ack of a tag behind one that is still running is delayed, as long as the run grows.
    The members of a pack share its tag, which is acknowledged when all are settled.
    """

    def __init__(
        self,
        channel: Channel,
        queue: str,
        vip: bool,
        room: int,
        give_up: Callable[[FanlineError], None],
        pack_size: int = 1,
    ) -> None:
        # The prefetch counts messages, and the first may be packs.
        prefetch = max(room // pack_size, _FIRST_PREFETCH)
        super().__init__(channel, queue, prefetch=prefetch, on_lost=give_up)
        self.room = room
        """How many events the worker wants in hand. The prefetch follows their messages' size."""
        self.vip = vip
        self.give_up = give_up
        """Ends the session, which returns all that is unacknowledged to its queue."""
        self.unacked: dict[int, str] = {}
        """The events' ids by their tags, in order. A pack has none."""
        self._packs: dict[int, _Pack] = {}
        self._unsettled_in_packs = 0
        self.on_pack_done: Callable[[int], object] = lambda pack_id: None
        self.throttle = Throttle(self, MEMORY_BYTES, self.give_back)
        self.first_deliveries = 0
        self.arrivals: deque[tuple[str, float, float | None]] = deque(maxlen=_ARRIVALS_KEPT)
        """The latest first deliveries: the event's id, when it came, and when it was due."""
        self._depths: deque[tuple[float, int]] = deque(maxlen=_DEPTHS_KEPT)
        """Readings of the depth: the time, and `first_deliveries` once that many more have come."""
        self._delayed: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def in_hand(self) -> int:
        return len(self.unacked) - len(self._packs) + self._unsettled_in_packs

    def add_pack(self, tag: int, pack_id: int, event_ids: list[str]) -> None:
        self._packs[tag] = _Pack(pack_id, event_ids, len(event_ids))
        self._unsettled_in_packs += len(event_ids)

    def refuses_pack(self, tag: int, events: int) -> bool:
        """Lowers a prefetch that was meant for single events, so that other workers get some."""
        fitting = max(self.room // events, _LEAST_PREFETCH)
        if self.in_hand < 2 * self.room or self.prefetch <= fitting:
            return False
        if is_refused := self.in_hand > 4 * self.room:
            self.throttle.refuse(tag)
        self.throttle.resize(fitting)
        return is_refused

    def widen(self) -> None:
        """Raises a prefetch that small messages have filled, or the last members of packs."""
        is_full = len(self.unacked) >= self.prefetch
        if is_full and self.prefetch < self.room and self.in_hand <= self.room // 2:
            self.throttle.resize(min(2 * self.prefetch, self.room) if self._packs else self.room)

    def acknowledge(self, tags: Collection[int], *, at_once: bool = False) -> None:
        if self._packs:
            tags, at_once = self._settle_members(tags), True
        self._delayed.update(tags)
        if run := list(takewhile(self._delayed.__contains__, self.unacked)):
            self._forget(run)
            self.ack(run[-1], multiple=True)
        if at_once and (behind := self._delayed.intersection(tags)):
            self._ack_each(sorted(behind))
        if len(self._delayed) > self.prefetch // 2:
            self.flush()
        elif self._delayed and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.flush)
        self.widen()

    def flush(self) -> None:
        self._ack_each(sorted(self._delayed))

    def give_back(self, tag: int) -> None:
        """To the head of the queue, from where it comes again with a new consumer timeout."""
        if pack := self._packs.get(tag):
            pack.is_returning = True
            self._settle_members([tag])
        else:
            del self.unacked[tag]
            self.requeue(tag)

    async def report(self, clock_offset: float) -> LaneReport:
        """The offset turns monotonic times into PostgreSQL's."""
        asked = time.monotonic() + clock_offset
        ready, attached = await self.inspect()
        self._depths.append((asked, self.first_deliveries + ready))
        packed = (pack.event_ids for pack in self._packs.values())
        held = list(filter(None, chain(self.unacked.values(), *packed)))
        arrivals = [Arrival(id_, at + clock_offset, due) for id_, at, due in self.arrivals]
        passed = [at for at, needed in self._depths if needed <= self.first_deliveries]
        return LaneReport(self.vip, ready, attached, held, arrivals, max(passed, default=None))

    def _settle_members(self, tags: Collection[int]) -> list[int]:
        """Takes a tag for each settled event, and returns those that are to be acknowledged."""
        whole = []
        for tag, events in Counter(tags).items():
            if pack := self._packs.get(tag):
                pack.unsettled -= events
                self._unsettled_in_packs -= events
                if pack.unsettled:
                    continue
                if pack.is_returning:
                    del self._packs[tag], self.unacked[tag]
                    self.requeue(tag)
                    continue
            whole.append(tag)
        return whole

    def _ack_each(self, tags: list[int]) -> None:
        self._forget(tags)
        for tag in tags:
            self.ack(tag)

    def _forget(self, tags: list[int]) -> None:
        self._delayed.difference_update(tags)
        for tag in tags:
            del self.unacked[tag]
            if self._packs and (pack := self._packs.pop(tag, None)) and self.is_open:
                self.on_pack_done(pack.id)
        if self._timer:
            self._timer.cancel()
            self._timer = None
