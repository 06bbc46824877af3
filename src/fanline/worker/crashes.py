"""Finds the event that kills its process.

A redelivered event is marked with the process until it is settled. Events that arrive with a dead
process's mark run with nothing else in flight, in groups that shrink with each mark. One that has
three marks, two of them from running alone, is a dead letter. Redeliveries without a mark stay in
batches, since most only sat in a prefetch buffer.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fanline.diagnosis import Kind
from fanline.postgres.database import Connection
from fanline.worker.delivery import Delivery, Results

FATAL_MARKS = 3
_FATAL_ALONE = 2
_SHRINKAGE = 8
SILENT_SECONDS = 5
"""By then a living worker has reported, and cleared the marks that an outage made it leave."""

_COUNT = f"""
    SELECT event_id, count(*), count(*) FILTER (WHERE alone),
           bool_or(seen_at > now() - interval '{SILENT_SECONDS} seconds') IS TRUE
    FROM fanline.crash_marks mark LEFT JOIN fanline.workers ON workers.id = worker
    WHERE mark.consumer = %s AND event_id = ANY(%s) AND worker <> %s AND NOT EXISTS (
        SELECT FROM fanline.inbox
        WHERE consumer = mark.consumer AND event_id = mark.event_id OFFSET 0)
    GROUP BY event_id
"""
_MARK = """
    INSERT INTO fanline.crash_marks (consumer, event_id, worker, alone)
    SELECT %s, unnest(%s::text[]), %s, %s ON CONFLICT DO NOTHING
"""
_CLEAR = """
    DELETE FROM fanline.crash_marks WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.crash_marks
        WHERE consumer = %(consumer)s AND event_id = ANY(%(ids)s)
          AND (worker = %(worker)s OR event_id = ANY(%(ended)s))
        FOR UPDATE SKIP LOCKED
    ))
"""


class Suspicion(NamedTuple):
    marks: int
    alone: int
    maybe_alive: bool
    """One of the marks is of a worker that has reported lately."""

    @property
    def is_fatal(self) -> bool:
        return self.marks >= FATAL_MARKS and self.alone >= _FATAL_ALONE

    def group_size(self, capacity: int) -> int:
        return 1 if self.marks >= FATAL_MARKS else max(capacity // int(_SHRINKAGE**self.marks), 1)


class Marks:
    def __init__(self, consumer: str, worker: str) -> None:
        self._consumer = consumer
        self._worker = worker
        self._settled: set[str] = set()
        """Their marks of this process are to go."""
        self._ended: set[str] = set()
        """They ran without killing it, so all their marks are to go."""

    @property
    def has_stale(self) -> bool:
        return bool(self._settled)

    async def count(self, db: Connection, suspects: Sequence[Delivery]) -> dict[str, Suspicion]:
        cursor = await db.execute(_COUNT, [self._consumer, _ids(suspects), self._worker])
        return {event_id: Suspicion(*counts) for event_id, *counts in await cursor.fetchall()}

    async def set(self, db: Connection, suspects: Sequence[Delivery], *, alone: bool) -> None:
        await db.execute(_MARK, [self._consumer, _ids(suspects), self._worker, alone])

    def given_back(self, deliveries: Iterable[Delivery]) -> None:
        self._settled.update(_ids(deliveries))

    def settled(self, results: Results) -> None:
        """Notes what `clear` is to remove."""
        self.given_back(failure.delivery for failure in results.failed)
        ended = [
            failure.delivery
            for failure in results.failed
            if failure.began or failure.diagnosis.kind is Kind.HOPELESS
        ]
        self._ended.update(_ids(results.done), _ids(results.duplicate), _ids(ended))
        self._settled |= self._ended

    async def clear(self, db: Connection) -> None:
        settled, ended = set(self._settled), set(self._ended)
        where = {"consumer": self._consumer, "worker": self._worker}
        await db.execute(_CLEAR, where | {"ids": list(settled), "ended": list(ended)})
        self._settled -= settled
        self._ended -= ended


def _ids(deliveries: Iterable[Delivery]) -> list[str]:
    return [delivery.event_id for delivery in deliveries if delivery.suspect]
