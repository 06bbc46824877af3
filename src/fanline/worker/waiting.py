"""Deliveries that have arrived and wait for their handler."""

import asyncio
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from fanline.consumer import Importance
from fanline.event import Envelope, decode_envelope
from fanline.worker.delivery import Delivery

BATCH_BYTES = 4 * 1024 * 1024
_MEMORY_BYTES = 8 * 1024 * 1024
_SMALL_BYTES = 2048
_SEGMENT_BYTES = 64 * 1024 * 1024
_VIP_TURNS = 4
_PATIENCE_SECONDS: dict[Importance, float] = {"high": 0, "normal": 0.05, "low": 0.1}
_STREAM_EVENTS = 10
_SECONDS_PER_EVENT = 0.0005
_LONGEST_GATHERING_SECONDS = 0.1


def gathering_seconds(importance: Importance, last_batch: int) -> float:
    """How long a handler rests after a batch, unless the next one is full sooner.

    A transaction costs as much as a hundred events in it. So a stream of thousands a second is
    taken in large batches, and so is any stream by a consumer that can wait.
    """
    for_the_stream = last_batch * _SECONDS_PER_EVENT if last_batch >= _STREAM_EVENTS else 0
    return _PATIENCE_SECONDS[importance] + min(for_the_stream, _LONGEST_GATHERING_SECONDS)


class _Segment:
    """A nameless file, gone when nothing refers to it or the process ends."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)


@dataclass(slots=True)
class _Spilled:
    without_body: Delivery
    segment: _Segment
    offset: int
    size: int

    def load(self) -> Delivery:
        delivery = self.without_body
        delivery.body = os.pread(self.segment.file.fileno(), self.size, self.offset)
        if delivery.event_id:
            delivery.envelope = decode_envelope(delivery.body)
        return delivery


class Spill:
    """Bounds the memory of waiting bodies. RabbitMQ's prefetch counts messages, not bytes."""

    def __init__(self) -> None:
        self._in_memory = 0
        self._segment: _Segment | None = None

    def store(self, delivery: Delivery) -> Delivery | _Spilled:
        """For a body above `_SMALL_BYTES`. The prefetch bounds the smaller ones."""
        size = len(delivery.body)
        if self._in_memory + size <= _MEMORY_BYTES:
            self._in_memory += size
            return delivery
        if self._segment is None or self._segment.size > _SEGMENT_BYTES:
            self._segment = _Segment()
        segment, offset = self._segment, self._segment.size
        segment.file.write(delivery.body)
        segment.file.flush()
        segment.size += size
        names = Envelope(delivery.event_id, delivery.envelope.event_type)
        return _Spilled(replace(delivery, body=b"", envelope=names), segment, offset, size)

    def fetch(self, stored: Delivery | _Spilled) -> Delivery:
        if isinstance(stored, _Spilled):
            return stored.load()
        if len(stored.body) > _SMALL_BYTES:
            self._in_memory -= len(stored.body)
        return stored


class Waiting:
    """Serves the vip lane four to one, so that neither lane starves."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._vip: deque[Delivery | _Spilled] = deque()
        self._normal: deque[Delivery | _Spilled] = deque()
        self._turn = 0
        self._wanted = 1
        self._hurried = False
        self._changed = asyncio.Event()
        self.closed = asyncio.Event()
        self.taken = 0
        """By the handler, so far."""

    def __len__(self) -> int:
        return len(self._vip) + len(self._normal)

    def put(self, delivery: Delivery) -> None:
        stored = self._spill.store(delivery) if len(delivery.body) > _SMALL_BYTES else delivery
        if delivery.lane.vip:
            self._vip.append(stored)
            self.hurry()
        else:
            self._normal.append(stored)
            if len(self._vip) + len(self._normal) >= self._wanted:
                self._changed.set()

    def hurry(self) -> None:
        """Ends the gathering of the next batch."""
        self._hurried = True
        self._changed.set()

    def close(self) -> None:
        self.closed.set()
        self._changed.set()

    async def ready(self) -> bool:
        """Waits for a delivery. False once closed: what is left goes back to the broker."""
        await self._until(1)
        return not self.closed.is_set()

    async def until_holding(self, deliveries: int, *, at_most: float) -> None:
        """Waits for that many, but no longer than `at_most` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                await self._until(deliveries)

    async def _until(self, deliveries: int) -> None:
        self._wanted = deliveries
        while not self.closed.is_set():
            if len(self) >= (1 if self._hurried else deliveries):
                return
            self._changed.clear()
            await self._changed.wait()

    def take(self, limit: int) -> list[Delivery]:
        """Whatever has arrived, up to the limit and about `BATCH_BYTES`."""
        batch: list[Delivery] = []
        size = 0
        vip, normal, fetch = self._vip, self._normal, self._spill.fetch
        for _ in range(min(limit, len(self))):
            if vip:
                self._turn = (self._turn + 1) % (_VIP_TURNS + 1)
            delivery = fetch((vip if vip and (self._turn or not normal) else normal).popleft())
            batch.append(delivery)
            if (size := size + delivery.size) >= BATCH_BYTES:
                break
        self._hurried = bool(self._vip or self._normal)  # It is behind already.
        self.taken += len(batch)
        return [] if self.closed.is_set() else batch

    def put_untried_first(self) -> None:
        for lane in (self._vip, self._normal):
            ordered = sorted(lane, key=lambda stored: not _peek(stored).journey.is_untried)
            lane.clear()
            lane.extend(ordered)

    def remove(self, is_wanted: Callable[[Delivery], bool]) -> list[Delivery]:
        """Up to about `BATCH_BYTES` of them, in order. The test sees no body."""
        removed: list[Delivery] = []
        size = 0
        for lane in (self._vip, self._normal):
            for _ in range(len(lane)):
                stored = lane.popleft()
                if size < BATCH_BYTES and is_wanted(_peek(stored)):
                    removed.append(self._spill.fetch(stored))
                    size += len(removed[-1].body)
                else:
                    lane.append(stored)
        return removed


def _peek(stored: Delivery | _Spilled) -> Delivery:
    return stored.without_body if isinstance(stored, _Spilled) else stored
