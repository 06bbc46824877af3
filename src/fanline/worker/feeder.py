"""Feeds a handler from the deliveries that wait for it, as far as its room and breaker allow."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol

from fanline.handler import Handler
from fanline.lifecycle import task_group, wait_any
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery
from fanline.worker.shared_lock import SharedLock
from fanline.worker.threads import POLL_SECONDS
from fanline.worker.waiting import BATCH_BYTES, Waiting, gathering_seconds

_IN_FLIGHT_BYTES = 2 * BATCH_BYTES
# A transactional handler's stuck threads have lost their connections, so they cost only memory.
_MOST_CUT_OFF_THREADS = 256
_PROBE_GATHERING_SECONDS = 0.1


class RunMode(NamedTuple):
    """How a feeder's events are run."""

    limit: int
    """How many at once."""
    separately: bool
    """Each in a call of its own, and not as one batch."""
    alone_in_handler: bool = False
    alone_in_worker: bool = False


class Slots:
    """The events that a feeder has running."""

    def __init__(self, mode: RunMode) -> None:
        self.mode = mode
        self.busy = self._bytes = 0
        self.freed = asyncio.Event()

    @property
    def room(self) -> int:
        if self._bytes >= _IN_FLIGHT_BYTES or (self.busy and not self.mode.separately):
            return 0
        return self.mode.limit - self.busy

    @property
    def is_alone(self) -> bool:
        """Whether one event is all that the worker runs."""
        return self.mode.alone_in_worker and self.busy == 1

    def occupy(self, deliveries: Sequence[Delivery]) -> None:
        self.busy += len(deliveries)
        self._bytes += sum([delivery.size for delivery in deliveries])

    def free(self, deliveries: Sequence[Delivery]) -> None:
        self.busy -= len(deliveries)
        self._bytes = self.busy and self._bytes - sum([delivery.size for delivery in deliveries])
        self.freed.set()


class Runner(Protocol):
    def run(self, batch: list[Delivery]) -> Coroutine[Any, Any, None]:
        """Handles and settles them, and frees their slots."""


class Feeder:
    def __init__(
        self,
        context: Context,
        handler: Handler,
        mode: RunMode,
        waiting: Waiting,
        new_runner: Callable[[Slots], Runner],
        locks: tuple[SharedLock, SharedLock],
    ) -> None:
        """`locks` are the handler's, and the worker's."""
        self.handler = handler
        self.waiting = waiting
        self._context = context
        self._mode = mode
        self._slots = Slots(mode)
        self._runner = new_runner(self._slots)
        self._breaker = context.heartbeat.breakers[handler]
        self._handler_lock, self._worker_lock = locks

    async def serve(self) -> None:
        """Returns once `waiting` is closed and all that was running is settled."""
        waiting, breaker = self.waiting, self._breaker
        async with task_group() as self._running:
            while await waiting.ready():
                if seconds := breaker.seconds_to_probe:
                    await wait_any(breaker.closed, waiting.closed, timeout=seconds)
                elif self._room() <= 0:
                    await self._until_freed()
                elif breaker.position == "half-open":
                    await self._probe()
                else:
                    await self._feed()

    async def _feed(self) -> None:
        taken, running = await self._start(self._mode.limit)
        if not self._mode.separately:
            await running
        if seconds := gathering_seconds(self._context.consumer.importance, taken):
            await self.waiting.until_holding(max(self._room(), 1), at_most=seconds)

    async def _probe(self) -> None:
        waiting, breaker = self.waiting, self._breaker
        left = breaker.probe_width
        while left and breaker.position == "half-open" and not waiting.closed.is_set():
            await waiting.until_holding(left + 1, at_most=_PROBE_GATHERING_SECONDS)
            if not waiting or self._room() <= 0:
                break
            waiting.put_untried_first()
            taken, running = await self._start(left)
            left -= taken
            # One probe that hangs must not hold up the rest after another has succeeded.
            ended = asyncio.Event()
            running.add_done_callback(lambda _, ended=ended: ended.set())  # type: ignore[misc]
            await wait_any(ended, breaker.closed)
        breaker.probed()

    async def _start(self, at_most: int) -> tuple[int, asyncio.Task[None]]:
        """Returns how many it took, and the task that runs them."""
        await self._handler_lock.enter(alone=self._mode.alone_in_handler)
        await self._worker_lock.enter(alone=self._mode.alone_in_worker)
        batch = self.waiting.take(min(at_most, max(self._room(), 1)))
        self._slots.occupy(batch)
        return len(batch), self._running.create_task(self._run(batch))

    async def _run(self, batch: list[Delivery]) -> None:
        try:
            if batch:
                self._context.meters.batch_size[self.handler].observe(len(batch))
                await self._runner.run(batch)
        finally:
            self._worker_lock.leave()
            self._handler_lock.leave()

    def _room(self) -> int:
        """An external thread that has outlasted its time limit still counts as running."""
        stuck = self.handler.threads.stuck if self.handler.threads else 0
        if self.handler.transactional:
            return self._slots.room if stuck < _MOST_CUT_OFF_THREADS else 0
        return min(self._slots.room, self.handler.capacity - self._slots.busy - stuck)

    async def _until_freed(self) -> None:
        handler, freed = self.handler, self._slots.freed
        freed.clear()
        if handler.threads and handler.threads.stuck:
            most = _MOST_CUT_OFF_THREADS if handler.transactional else handler.capacity
            await handler.threads.until_fewer_stuck(most, self._context.stop)
            await wait_any(freed, timeout=POLL_SECONDS)
        else:
            await freed.wait()
