"""Finds the event that kills its process.

A redelivered event is marked with the process until it is settled. Events that arrive with a dead
process's mark run with nothing else in flight, in groups that shrink with each mark. One that has
three marks, two of them from running alone, is a dead letter. It keeps them until a replay, so
that a second copy of it does not start over. Redeliveries without a mark stay in batches, since
most only sat in a prefetch buffer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from fanline.store import crash_marks, workers
from fanline.worker.delivery import Delivery, Results
from fanline.worker.pools import Pools

FATAL_MARKS = 3
_FATAL_ALONE = 2
_SHRINKAGE = 8

_COUNT = f"""
    SELECT event_id, count(*), count(*) FILTER (WHERE alone), bool_or({workers.LIVE}) IS TRUE
    FROM fanline.crash_marks mark LEFT JOIN fanline.workers ON workers.id = worker
    WHERE mark.consumer = %s AND event_id = ANY(%s) AND worker <> %s AND NOT EXISTS (
        SELECT FROM fanline.inbox
        WHERE consumer = mark.consumer AND event_id = mark.event_id OFFSET 0)
    GROUP BY event_id
"""


class Suspicion(NamedTuple):
    marks: int
    alone: int
    maybe_alive: bool
    """One of the marks is a live worker's, which an outage may have kept from clearing it."""

    @property
    def is_fatal(self) -> bool:
        return self.marks >= FATAL_MARKS and self.alone >= _FATAL_ALONE

    def group_size(self, capacity: int) -> int:
        return 1 if self.marks >= FATAL_MARKS else max(capacity // int(_SHRINKAGE**self.marks), 1)


class Marks:
    def __init__(self, consumer: str, worker: str, pools: Pools) -> None:
        self._consumer = consumer
        self._worker = worker
        self._pools = pools
        self._settled: set[str] = set()
        """Their marks of this process are to go."""
        self._innocent: set[str] = set()
        """They ran without killing it, so all their marks are to go."""

    async def count(self, deliveries: Iterable[Delivery]) -> dict[str, Suspicion]:
        if not (ids := _suspects(deliveries)):
            return {}
        async with self._pools.connection() as db:
            cursor = await db.execute(_COUNT, [self._consumer, ids, self._worker])
            return {event_id: Suspicion(*counts) for event_id, *counts in await cursor.fetchall()}

    async def add(self, deliveries: Iterable[Delivery], *, alone: bool) -> None:
        if ids := _suspects(deliveries):
            async with self._pools.connection() as db:
                await crash_marks.add(db, self._consumer, self._worker, ids, alone)

    def given_back(self, deliveries: Iterable[Delivery]) -> None:
        self._settled.update(_suspects(deliveries))

    def settled(self, results: Results) -> None:
        """Notes what `clear` is to remove."""
        self.given_back(failure.delivery for failure in results.failed)
        self.given_back(each.delivery for each in results.held)
        ran = [failure.delivery for failure in results.failed if failure.began]
        self._innocent.update(*map(_suspects, (results.done, results.duplicate, ran)))
        self._settled |= self._innocent

    async def clear(self) -> None:
        if self._settled:
            async with self._pools.connection() as db:
                settled, innocent = set(self._settled), set(self._innocent)
                await crash_marks.clear(db, self._consumer, self._worker, settled, innocent)
                self._settled -= settled
                self._innocent -= innocent


def _suspects(deliveries: Iterable[Delivery]) -> list[str]:
    return [delivery.event_id for delivery in deliveries if delivery.suspect]
