"""Finds the event that kills its process.

A redelivered event is marked with the process while it runs. One that arrives with a dead
process's mark runs with nothing else in flight, and the third mark makes it a dead letter.
Redeliveries without a mark stay in batches, since most only sat in a prefetch buffer.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from consumers.runtime.delivery import Delivery, Results
from fanline.database import Connection
from fanline.errors import ServerAway
from fanline.outcome import NotNow

FATAL_MARKS = 3

_COUNT = """
    SELECT event_id, count(*) FROM fanline.crash_marks
    WHERE consumer = %s AND event_id = ANY(%s) AND worker <> %s GROUP BY event_id
"""
_MARK = """
    INSERT INTO fanline.crash_marks (consumer, event_id, worker)
    SELECT %s, unnest(%s::text[]), %s ON CONFLICT DO NOTHING
"""
_CLEAR = """
    DELETE FROM fanline.crash_marks WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.crash_marks
        WHERE consumer = %(consumer)s AND event_id = ANY(%(ids)s)
          AND (worker = %(worker)s OR event_id = ANY(%(cleared)s))
        FOR UPDATE SKIP LOCKED
    ))
"""


class Marks:
    def __init__(self, consumer: str, worker: str) -> None:
        self._consumer = consumer
        self._worker = worker

    async def count(self, db: Connection, suspects: Sequence[Delivery]) -> dict[str, int]:
        cursor = await db.execute(_COUNT, [self._consumer, _ids(suspects), self._worker])
        return dict(await cursor.fetchall())

    async def set(self, db: Connection, suspects: Sequence[Delivery]) -> None:
        await db.execute(_MARK, [self._consumer, _ids(suspects), self._worker])

    async def clear(self, db: Connection, suspects: Sequence[Delivery], results: Results) -> None:
        """Removes this process's marks, and all marks of an event that has come to an end."""
        failed = [d for d, error in results.failed if not isinstance(error, NotNow | ServerAway)]
        await db.execute(
            _CLEAR,
            {
                "consumer": self._consumer,
                "worker": self._worker,
                "ids": _ids(suspects),
                "cleared": _ids([*results.done, *results.duplicate, *failed]),
            },
        )


class Floor:
    """Any number of batches share it, until a suspect needs it alone."""

    def __init__(self) -> None:
        self._sharing = 0
        self._empty = asyncio.Event()
        self._empty.set()
        self._door = asyncio.Lock()

    async def enter(self) -> None:
        async with self._door:
            self._sharing += 1
            self._empty.clear()

    def leave(self) -> None:
        self._sharing -= 1
        if not self._sharing:
            self._empty.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._door:
            await self._empty.wait()
            yield


def _ids(deliveries: Iterable[Delivery]) -> list[str]:
    return [delivery.event_id for delivery in deliveries]
