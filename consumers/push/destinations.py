"""Shares a worker's concurrency among destinations, so that a slow one delays no other.

A send that finds its destination full waits its turn only while that destination keeps answering
promptly. Otherwise it is turned away, which frees its place in the worker.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

CONCURRENCY = 512
PER_DESTINATION = 128
# With this many requests open, a destination that is not known to be prompt gets only a few.
CROWDED = CONCURRENCY // 2
PER_DESTINATION_WHEN_CROWDED = 8

PROMPT_SECONDS = 0.5
PATIENCE_SECONDS = 1.0
"""A destination with no prompt answer for this long is slow."""
LONGEST_WAIT_SECONDS = 5.0
_MAX_PAUSES = 10_000


class Busy(Exception):
    """The destination has its share of the worker already."""


@dataclass
class _Destination:
    trusted_until: float
    prompt: bool = False
    open: int = 0
    waiting: deque[tuple[float, asyncio.Future[bool]]] = field(default_factory=deque)
    """When each waiting send came, and where it learns whether it may go."""
    timer: asyncio.TimerHandle | None = None


class Destinations:
    def __init__(self) -> None:
        self._busy: dict[str, _Destination] = {}
        self._open = 0

    @asynccontextmanager
    async def slot(self, origin: str) -> AsyncIterator[None]:
        """Raises `Busy`."""
        if (destination := self._busy.get(origin)) is None:
            destination = self._busy[origin] = _Destination(time.monotonic() + PATIENCE_SECONDS)
        if not destination.waiting and self._has_room(destination):
            self._take(destination)
        else:
            await self._wait_for_slot(origin, destination)
        began = time.monotonic()
        try:
            yield
        finally:
            now = time.monotonic()
            if now - began <= PROMPT_SECONDS:
                destination.prompt, destination.trusted_until = True, now + PATIENCE_SECONDS
            self._release(origin, destination)

    def _has_room(self, destination: _Destination) -> bool:
        prompt = destination.prompt and time.monotonic() < destination.trusted_until
        roomy = prompt or self._open < CROWDED
        return destination.open < (PER_DESTINATION if roomy else PER_DESTINATION_WHEN_CROWDED)

    def _take(self, destination: _Destination) -> None:
        destination.open += 1
        self._open += 1

    def _release(self, origin: str, destination: _Destination) -> None:
        destination.open -= 1
        self._open -= 1
        while destination.waiting and self._has_room(destination):
            _, admitted = destination.waiting.popleft()
            if not admitted.done():
                self._take(destination)
                admitted.set_result(True)
        if not destination.open:
            del self._busy[origin]

    async def _wait_for_slot(self, origin: str, destination: _Destination) -> None:
        admitted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        destination.waiting.append((time.monotonic(), admitted))
        if destination.timer is None:
            self._expire_waiters(destination)
        try:
            if not await admitted:
                raise Busy("it is slow, and has its share of the requests already")
        except asyncio.CancelledError:
            if admitted.done() and not admitted.cancelled() and admitted.result():
                self._release(origin, destination)
            raise

    def _expire_waiters(self, destination: _Destination) -> None:
        """Refuses the sends that have waited too long, and sets a timer for the next one."""
        destination.timer = None
        while destination.waiting:
            came, admitted = destination.waiting[0]
            left = min(destination.trusted_until, came + LONGEST_WAIT_SECONDS) - time.monotonic()
            if left > 0:
                loop = asyncio.get_running_loop()
                destination.timer = loop.call_later(left, self._expire_waiters, destination)
                return
            destination.waiting.popleft()
            if not admitted.done():
                admitted.set_result(False)


class Pauses:
    """The addresses and destinations that asked to be left alone. The oldest go first."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}  # By hash, since an address can have 2 kB.

    def begin(self, name: str, seconds: float) -> None:
        until = max(self._until.pop(hash(name), 0), time.monotonic() + seconds)
        self._until[hash(name)] = until
        if len(self._until) > _MAX_PAUSES:
            del self._until[next(iter(self._until))]

    def seconds_left(self, *names: str) -> float:
        until = max(self._until.get(hash(name), 0) for name in names)
        return max(0, until - time.monotonic())
