"""A worker's subscription to one of its consumer's two queues, and its acknowledgements."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection
from itertools import takewhile

from fanline.amqp.subscription import Subscription
from fanline.amqp.throttle import Throttle
from fanline.amqp.transport import Channel
from fanline.errors import FanlineError
from fanline.store.workers import Arrival, LaneReport
from fanline.worker.spool import MEMORY_BYTES

_DELAY_SECONDS = 0.25
_ARRIVALS_KEPT = 50
_DEPTHS_KEPT = 100


class Lane(Subscription):
    """One frame acknowledges an unbroken run of tags, at a fraction of the cost of each alone.

    So the ack of a tag behind one that is still running is delayed, as long as the run grows.
    """

    def __init__(
        self,
        channel: Channel,
        queue: str,
        vip: bool,
        prefetch: int,
        give_up: Callable[[FanlineError], None],
    ) -> None:
        super().__init__(channel, queue, prefetch=prefetch, on_lost=give_up)
        self.vip = vip
        self.give_up = give_up
        """Ends the session, which returns all that is unacknowledged to its queue."""
        self.unacked: dict[int, str] = {}
        """The events' ids by their tags, in order."""
        self.throttle = Throttle(self, MEMORY_BYTES, self.give_back)
        self.first_deliveries = 0
        self.arrivals: deque[tuple[str, float, float | None]] = deque(maxlen=_ARRIVALS_KEPT)
        """The latest first deliveries: the event's id, when it came, and when it was due."""
        self._depths: deque[tuple[float, int]] = deque(maxlen=_DEPTHS_KEPT)
        """Readings of the depth: the time, and `first_deliveries` once that many more have come."""
        self._delayed: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    def acknowledge(self, tags: Collection[int], *, at_once: bool = False) -> None:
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

    def flush(self) -> None:
        self._ack_each(sorted(self._delayed))

    def give_back(self, tag: int) -> None:
        """To the head of the queue, from where it comes again with a new consumer timeout."""
        del self.unacked[tag]
        self.requeue(tag)

    async def report(self, clock_offset: float) -> LaneReport:
        """The offset turns monotonic times into PostgreSQL's."""
        asked = time.monotonic() + clock_offset
        ready, attached = await self.inspect()
        self._depths.append((asked, self.first_deliveries + ready))
        held = list(filter(None, self.unacked.values()))
        arrivals = [Arrival(id_, at + clock_offset, due) for id_, at, due in self.arrivals]
        passed = [at for at, needed in self._depths if needed <= self.first_deliveries]
        return LaneReport(self.vip, ready, attached, held, arrivals, max(passed, default=None))

    def _ack_each(self, tags: list[int]) -> None:
        self._forget(tags)
        for tag in tags:
            self.ack(tag)

    def _forget(self, tags: list[int]) -> None:
        self._delayed.difference_update(tags)
        for tag in tags:
            del self.unacked[tag]
        if self._timer:
            self._timer.cancel()
            self._timer = None
