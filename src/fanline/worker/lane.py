"""One queue's channel, and its acknowledgements."""

import asyncio
from collections import deque
from collections.abc import Collection
from itertools import takewhile

from fanline.amqp.connection import Channel

_HOLD_SECONDS = 0.25
_ARRIVALS_KEPT = 50


class Lane:
    """Delivery tags belong to its channel, and die with it.

    One frame acknowledges an unbroken run of tags, at a fraction of the broker's cost for each
    alone. So a tag behind one that is still running is held, for as long as the run keeps growing.
    """

    def __init__(self, channel: Channel, queue: str, *, vip: bool, prefetch: int) -> None:
        self.channel = channel
        self.queue = queue
        self.vip = vip
        self.prefetch = prefetch
        self.unacked: dict[int, str] = {}
        """The events' ids by their tags, in order."""
        self.received = 0
        """First deliveries so far."""
        self.arrivals: deque[tuple[str, float, float | None]] = deque(maxlen=_ARRIVALS_KEPT)
        """The latest of them: the event, the monotonic time, and when it was due."""
        self.cancelled = False
        self._held: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_open(self) -> bool:
        """Otherwise the broker has taken back all that it delivered."""
        return bool(self.channel.raw.is_open) and not self.cancelled

    def ack(self, tags: Collection[int], *, at_once: bool = False) -> None:
        self._held.update(tags)
        if run := list(takewhile(self._held.__contains__, self.unacked)):
            self._forget(run)
            if self.is_open:
                self.channel.raw.basic_ack(run[-1], multiple=True)
        if at_once and (behind := self._held.intersection(tags)):
            self._ack_each(sorted(behind))
        if len(self._held) > self.prefetch // 2:
            self.flush()
        elif self._held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self.flush)

    def flush(self) -> None:
        self._ack_each(sorted(self._held))

    def _ack_each(self, tags: list[int]) -> None:
        self._forget(tags)
        if self.is_open:
            for tag in tags:
                self.channel.raw.basic_ack(tag)

    def give_back(self, tag: int) -> None:
        """To the head of the queue, from where it comes again with a new consumer timeout."""
        del self.unacked[tag]
        if self.is_open:
            self.channel.raw.basic_nack(tag, requeue=True)

    def _forget(self, tags: list[int]) -> None:
        self._held.difference_update(tags)
        for tag in tags:
            del self.unacked[tag]
        if self._timer:
            self._timer.cancel()
            self._timer = None
