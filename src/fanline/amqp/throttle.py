"""Lowers a subscription's prefetch while its messages are too large to keep."""

import asyncio
import time
from collections.abc import Callable

from fanline.amqp.subscription import Subscription
from fanline.errors import FanlineError
from fanline.logs import log

_LEAST_PREFETCH = 2
_REVIEW_SECONDS = 5


class Throttle:
    def __init__(
        self,
        subscription: Subscription,
        room_bytes: int,
        give_back: Callable[[int], None] | None = None,
    ) -> None:
        self._subscription = subscription
        self._room_bytes = room_bytes
        self._give_back = give_back or subscription.requeue
        self._usual = subscription.prefetch
        self._refused: list[int] = []
        self._changing: asyncio.Task[None] | None = None
        self._largest, self._review_at = 0, 0.0
        self.is_active = False
        """Otherwise `refuses` need be asked only when there is no room."""

    def refuses(self, tag: int, size: int, *, has_room: bool) -> bool:
        """If so, the caller drops the message. It goes back to its queue, in its order."""
        prefetch, self._largest = self._subscription.prefetch, max(self._largest, size)
        fitting = min(max(self._room_bytes // max(self._largest, 1), _LEAST_PREFETCH), self._usual)
        if self._refused or (not has_room and 2 * fitting <= prefetch):
            self._refused.append(tag)
            self._change(fitting)
            return True
        if time.monotonic() > self._review_at:
            self._largest, self._review_at = 0, time.monotonic() + _REVIEW_SECONDS
            if fitting > prefetch and (fitting >= 2 * prefetch or fitting == self._usual):
                self._change(fitting)
        return False

    def refuse(self, tag: int) -> None:
        """The message goes back to its queue at the next change of the prefetch."""
        self._refused.append(tag)

    def resize(self, prefetch: int) -> None:
        """Makes that the usual prefetch, unless it is to rise while large messages keep it low."""
        is_held_down = self.is_active and prefetch > self._subscription.prefetch
        if self._changing is None and not is_held_down:
            self._usual = prefetch
            self._change(prefetch)

    def _change(self, prefetch: int) -> None:
        if self._changing is None:
            self.is_active = True
            self._changing = asyncio.create_task(self._resubscribe(prefetch))

    async def _resubscribe(self, prefetch: int) -> None:
        """A quorum queue keeps the prefetch that its consumer began with."""
        subscription = self._subscription
        try:
            await subscription.stop()
            if self._refused and prefetch < self._usual:
                prefetch = min(prefetch, subscription.prefetch)
                log.warning(
                    "There is no room for more waiting events, so fewer are taken at once",
                    queue=subscription.queue,
                    prefetch=prefetch,
                )
            for tag in self._refused:
                self._give_back(tag)
            self._refused.clear()
            self._review_at, self._changing = time.monotonic() + _REVIEW_SECONDS, None
            self.is_active = prefetch < self._usual
            await subscription.consume(prefetch)
        except FanlineError as error:
            subscription.fail(error)
