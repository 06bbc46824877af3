"""Deliveries wait here for their handler, and start in batches as its room and breaker allow."""

import asyncio
from asyncio import FIRST_COMPLETED
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fanline.consumer import Importance
from fanline.event import Envelope, decode_envelope
from fanline.lifecycle import task_group, wait_any
from fanline.worker.delivery import BATCH_BYTES, Delivery
from fanline.worker.runner import Runner
from fanline.worker.spool import OnDisk, Spool
from fanline.worker.threads import POLL_SECONDS

# The prefetch alone bounds the memory of bodies up to this size.
SMALL_BYTES = 2048
_VIP_TURNS = 4
_REST_SECONDS: dict[Importance, float] = {"high": 0, "normal": 0.05, "low": 0.1}
_STREAM_EVENTS = 10
_SECONDS_PER_EVENT = 0.0005
_LONGEST_GATHERING_SECONDS = 0.1
# A transactional handler's stuck threads have lost their connections, so they cost only memory.
_MOST_CUT_OFF_THREADS = 256


def gathering_seconds(importance: Importance, last_batch: int) -> float:
    """How long a handler rests after a batch, unless the next one is full sooner.

    A transaction costs as much as a hundred events in it. So a stream of thousands a second is
    taken in large batches, and so is any stream by a consumer that can wait.
    """
    for_the_stream = last_batch * _SECONDS_PER_EVENT if last_batch >= _STREAM_EVENTS else 0
    return _REST_SECONDS[importance] + min(for_the_stream, _LONGEST_GATHERING_SECONDS)


class Waiting:
    """A queue of deliveries. It serves the vip lane four to one, so that neither lane starves.

    Events that were held take turns with the normal lane, a batch each.
    """

    def __init__(self, spool: Spool) -> None:
        self.closed = asyncio.Event()
        self.taken = 0
        """By the handler, so far."""
        self._spool = spool
        self._vip: deque[Delivery] = deque()
        self._normal: deque[Delivery] = deque()
        self._released: deque[Delivery] = deque()
        self._released_first = False
        self._turn = 0
        self._wanted = 1
        self._hurried = False
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._vip) + len(self._normal) + len(self._released)

    def put(self, delivery: Delivery) -> None:
        if len(delivery.body) > SMALL_BYTES:
            delivery.spooled = self._spool.put(delivery.body)
            if isinstance(delivery.spooled, OnDisk):  # The envelope's data refers to the body.
                delivery.body = b""
                delivery.envelope = Envelope(delivery.event_id, delivery.envelope.event_type)
        if delivery.lane.vip or delivery.claim:
            (self._vip if delivery.lane.vip else self._released).append(delivery)
            self.hurry()
        else:
            self._normal.append(delivery)
            if len(self._vip) + len(self._normal) >= self._wanted:
                self._changed.set()

    def hurry(self) -> None:
        """Ends the gathering of the next batch."""
        self._hurried = True
        self._changed.set()

    def close(self) -> None:
        self.closed.set()
        self._changed.set()

    async def ready(self, deliveries: int = 1) -> bool:
        """Waits for that many. False once closed: what is left goes back to the broker."""
        self._wanted = deliveries
        while not self.closed.is_set() and len(self) < (1 if self._hurried else deliveries):
            self._changed.clear()
            await self._changed.wait()
        return not self.closed.is_set()

    async def gather(self, deliveries: int, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.ready(deliveries)

    def take(self, limit: int) -> list[Delivery]:
        """Whatever has arrived, up to the limit and about `BATCH_BYTES`."""
        batch: list[Delivery] = []
        size, vip, first, second = 0, self._vip, self._normal, self._released
        self._released_first = bool(second) and not self._released_first
        if self._released_first:
            first, second = second, first
        for _ in range(min(limit, len(self))):
            normal = first or second
            if vip:
                self._turn = (self._turn + 1) % (_VIP_TURNS + 1)
            delivery = (vip if vip and (self._turn or not normal) else normal).popleft()
            batch.append(self._unspooled(delivery) if delivery.spooled else delivery)
            if (size := size + delivery.size) >= BATCH_BYTES:
                break
        self._hurried = bool(self)  # It is behind already.
        self.taken += len(batch)
        return [] if self.closed.is_set() else batch

    def put_untried_first(self) -> None:
        self._vip, self._normal, self._released = (
            deque(sorted(lane, key=lambda delivery: not delivery.state.is_untried))
            for lane in (self._vip, self._normal, self._released)
        )

    def remove(self, is_wanted: Callable[[Delivery], bool]) -> list[Delivery]:
        """Up to about `BATCH_BYTES` of them, in order. The test may see no body."""
        removed: list[Delivery] = []
        size = 0
        for lane in (self._vip, self._normal, self._released):
            for _ in range(len(lane)):
                delivery = lane.popleft()
                if size < BATCH_BYTES and is_wanted(delivery):
                    removed.append(self._unspooled(delivery))
                    size += len(delivery.body)
                else:
                    lane.append(delivery)
        return removed

    def _unspooled(self, delivery: Delivery) -> Delivery:
        if kept := delivery.spooled:
            delivery.body, delivery.spooled = self._spool.take(kept), None
            if isinstance(kept, OnDisk) and delivery.event_id:
                delivery.envelope = decode_envelope(delivery.body)
        return delivery


class ReadWriteLock:
    """Any number of batches run together, until one needs to run alone. Any task may leave it."""

    def __init__(self) -> None:
        self._running = 0
        self._alone = False
        self._empty = asyncio.Event()
        self._entering = asyncio.Lock()

    async def enter(self, *, alone: bool) -> None:
        async with self._entering:
            if self._running and (alone or self._alone):
                await self._empty.wait()
            self._running += 1
            self._alone = alone
            self._empty.clear()

    def leave(self) -> None:
        self._running -= 1
        if not self._running:
            self._empty.set()


@dataclass
class Batcher:
    """Starts the calls of one handler in one mode."""

    runner: Runner
    importance: Importance
    waiting: Waiting
    handler_lock: ReadWriteLock
    worker_lock: ReadWriteLock

    async def serve(self) -> None:
        """Returns once `waiting` is closed and all that was running is settled."""
        waiting, breaker, mode = self.waiting, self.runner.breaker, self.runner.slots.mode
        batches: set[asyncio.Task[None]] = set()
        async with task_group() as self._running:
            while await waiting.ready():
                if seconds := breaker.seconds_to_probe:
                    await wait_any(breaker.closed, waiting.closed, timeout=seconds)
                elif self._room() <= 0:
                    await self._until_freed()
                elif breaker.position == "half-open":
                    await self._probe()
                else:
                    taken, running = await self._start(mode.limit)
                    if not mode.separately:
                        batches.add(running)
                        while len(batches) >= mode.batches:
                            _, batches = await asyncio.wait(batches, return_when=FIRST_COMPLETED)
                    if seconds := gathering_seconds(self.importance, taken):
                        await waiting.gather(max(self._room(), 1), seconds)

    async def _start(self, at_most: int) -> tuple[int, asyncio.Task[None]]:
        """Returns how many it took, and the task that runs them."""
        await self.handler_lock.enter(alone=self.runner.slots.mode.alone_in_handler)
        await self.worker_lock.enter(alone=self.runner.slots.mode.alone_in_worker)
        batch = self.waiting.take(min(at_most, max(self._room(), 1)))
        self.runner.slots.occupy(batch)
        running = self._running.create_task(self._run(batch))
        # Callbacks, since a task that is cancelled before it starts runs no `finally`.
        running.add_done_callback(lambda _: self.worker_lock.leave())
        running.add_done_callback(lambda _: self.handler_lock.leave())
        return len(batch), running

    async def _run(self, batch: list[Delivery]) -> None:
        if batch:
            self.runner.batch_size.observe(len(batch))
            await self.runner.run(batch)

    async def _probe(self) -> None:
        waiting, breaker = self.waiting, self.runner.breaker
        left = breaker.probe_width
        while left and breaker.position == "half-open" and not waiting.closed.is_set():
            await waiting.gather(left + 1, _LONGEST_GATHERING_SECONDS)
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

    def _room(self) -> int:
        """An external thread that has outlasted its time limit still counts as running."""
        handler, slots = self.runner.handler, self.runner.slots
        stuck = handler.threads.stuck if handler.threads else 0
        if handler.transactional:
            return slots.room if stuck < _MOST_CUT_OFF_THREADS else 0
        return min(slots.room, handler.capacity - slots.busy - stuck * (handler.batch_size or 1))

    async def _until_freed(self) -> None:
        handler, freed = self.runner.handler, self.runner.slots.freed
        freed.clear()
        if handler.threads and handler.threads.stuck:
            most = _MOST_CUT_OFF_THREADS if handler.transactional else handler.concurrency
            await handler.threads.until_fewer_stuck(most, self.runner.stop)
            await wait_any(freed, timeout=POLL_SECONDS)
        else:
            await freed.wait()
