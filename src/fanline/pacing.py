"""The pacer of a replay or a rewind. It bounds the rate, and how many events are unsettled.

The sender finds out what became of its events, and says how many may be unsettled at a time.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Generic, TypeVar

from fanline.errors import UsageError
from fanline.lifecycle import wait_any

IDLE_SECONDS = 1.0
"""After so long without movement the pacer polls less often."""
_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.25
_STEP_SECONDS = 0.1

Key = TypeVar("Key")


def check_rate(rate: float | None) -> None:
    if rate is not None and not 0 < rate < math.inf:
        raise UsageError("The rate must be a number of events a second above 0.")


class Pacer(Generic[Key]):
    def __init__(self, rate: float | None, cancel: asyncio.Event | None = None) -> None:
        check_rate(rate)
        self.cancel = cancel or asyncio.Event()
        self.unsettled: dict[Key, float] = {}
        """When each was sent."""
        self._rate = rate
        self._next_send = self._moved_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """How long ago an event was last sent or settled."""
        return time.monotonic() - self._moved_at

    def allowed(self, room: int) -> int:
        """How many of `room` events the rate lets go now."""
        if room <= 0 or time.monotonic() < self._next_send:
            return 0
        return min(room, math.ceil(self._rate * _STEP_SECONDS)) if self._rate else room

    def sent(self, keys: list[Key]) -> None:
        self._moved_at = now = time.monotonic()
        self.unsettled.update(dict.fromkeys(keys, now))
        if self._rate:  # A wait for the consumer saves up no burst.
            self._next_send = max(self._next_send, now - _STEP_SECONDS) + len(keys) / self._rate

    def settled(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self.unsettled[key]
            self._moved_at = time.monotonic()

    async def pause(self) -> None:
        """Waits until it is worth asking again, or for a cancel."""
        early = self._next_send - time.monotonic()
        poll = _IDLE_POLL_SECONDS if self.idle_seconds > IDLE_SECONDS else _POLL_SECONDS
        await wait_any(self.cancel, timeout=min(early, _IDLE_POLL_SECONDS) if early > 0 else poll)
