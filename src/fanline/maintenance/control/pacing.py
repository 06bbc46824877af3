"""Keeps a rewind just ahead of its consumer, so that a live event finds a short queue."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from fanline.amqp.connection import Broker
from fanline.maintenance.monitoring.consumers import find_consumer
from fanline.maintenance.monitoring.depths import read_queues
from fanline.postgres.database import Connection
from fanline.topology.layout import Layout

_WORK_AHEAD_SECONDS = 0.5
_LEAST_AHEAD = 20
_MOST_AHEAD = 4000
AHEAD_OF_NO_WORKER = 1000
_POLL_SECONDS = 0.02
_STALLED_POLL_SECONDS = 0.5
# By then a worker's report includes an event that it holds.
_REPORTED_SECONDS = 2
_STALLED_SECONDS = 5

_DONE = """
    SELECT id FROM unnest(%s::text[]) AS id, LATERAL (
        SELECT FROM fanline.inbox WHERE consumer = %s AND event_id = id LIMIT 1
    ) found
"""
_HELD = """
    SELECT count(*) FROM unnest(%s::text[]) AS sent, LATERAL (
        SELECT FROM fanline.held WHERE consumer = %s AND event_id = sent LIMIT 1
    ) found
"""
_NOT_RELAYED = f"""
    SELECT count(*) FILTER (WHERE target = %s), count(*) = {2 * _MOST_AHEAD} FROM (
        SELECT target FROM fanline.outbox WHERE NOT vip AND available_at <= now()
        ORDER BY available_at LIMIT {2 * _MOST_AHEAD}
    ) due
"""


class Pacer:
    def __init__(
        self, db: Connection, broker: Broker, layout: Layout, consumer: str, rate: float | None
    ) -> None:
        self._db = db
        self._broker = broker
        self._layout = layout
        self._consumer = consumer
        self._rate = rate
        self._next_send = time.monotonic()
        self._unfinished: dict[str, float] = {}
        self._finished: deque[float] = deque()

    def sent(self, event_ids: list[str]) -> None:
        now = time.monotonic()
        self._unfinished.update(dict.fromkeys(event_ids, now))
        if self._rate:  # A wait for the consumer saves up no burst.
            self._next_send = max(self._next_send, now - 0.1) + len(event_ids) / self._rate

    async def room(self, on_stall: Callable[[], None]) -> int:
        """Waits until some events may be sent, and tells how many."""
        await asyncio.sleep(max(self._next_send - time.monotonic(), 0))
        began, pause = time.monotonic(), _POLL_SECONDS
        while (room := await self._room_now()) <= 0:
            if pause == _POLL_SECONDS and time.monotonic() - began > _STALLED_SECONDS:
                pause = _STALLED_POLL_SECONDS
                on_stall()
            await asyncio.sleep(pause)
        return min(room, max(round(self._rate / 10), 1)) if self._rate else room

    async def _room_now(self) -> int:
        db, name, now = self._db, self._consumer, time.monotonic()
        cursor = await db.execute(_DONE, [list(self._unfinished), name], prepare=False)
        for (event_id,) in await cursor.fetchall():
            del self._unfinished[event_id]
            self._finished.append(now)
        while self._finished and self._finished[0] < now - _WORK_AHEAD_SECONDS:
            self._finished.popleft()
        cursor = await db.execute(_NOT_RELAYED, [name], prepare=False)
        [(not_relayed, relay_is_behind)] = await cursor.fetchall()
        queues = await read_queues(self._broker, self._layout, name)
        cursor = await db.execute(_HELD, [list(self._unfinished), name], prepare=False)
        [(set_aside,)] = await cursor.fetchall()
        queued = not_relayed + queues.backlog + set_aside

        # What is neither done, queued nor in a worker's hands has failed, and delays nobody.
        held = queued + (await find_consumer(db, name)).in_flight
        overdue = [id for id, at in self._unfinished.items() if at < now - _REPORTED_SECONDS]
        for event_id in overdue[: max(len(overdue) - held, 0)]:
            del self._unfinished[event_id]

        allowed = min(max(len(self._finished), _LEAST_AHEAD), _MOST_AHEAD)
        if not queues.attached:
            allowed = AHEAD_OF_NO_WORKER
        return 0 if relay_is_behind else int(allowed - max(queued, len(self._unfinished)))
