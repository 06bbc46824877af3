"""Decides how many of a consumer's outstanding events nothing can be holding.

The broker tells how many messages a queue has, never which. So a loss is a shortfall: more events
are outstanding than the queues and the workers hold between them. Those figures cannot be read at
one instant, and each rule here errs towards "waiting".
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import cast

from fanline.consumer import MAX_IN_FLIGHT
from fanline.database import Connection
from operations.accounting.outstanding import linear_snapshot
from operations.monitoring.consumers import ConsumerState, find_consumer
from operations.monitoring.depths import QueueDepth, read_queue, read_queues
from outbox_relay.batch import PUBLISHING_LOCK
from topology import replacements
from topology.broker import Broker
from topology.layout import Layout

_ROUNDS = 8
_READINGS = 8
_READING_GAP_SECONDS = 0.04
_LULL_SECONDS = 0.2
_REPORT_SECONDS = 2.5
FULL_HANDS = 2 * MAX_IN_FLIGHT
"""The most that the broker gives one worker, over both lanes."""
# Beyond this many in a round, expired retries may pile up in the broker, where no depth shows them.
_MOST_FAILURES = 300

_NOW = "SELECT clock_timestamp()"
# A row's `published_at` is when its relay's pass began, so a pass that is open holds this back.
_ALL_QUEUED_UP_TO = f"""
    SELECT least(
               coalesce((SELECT max(published_at) FROM fanline.event_log), 'epoch'),
               min(coalesce(xact_start, now() - interval '2 minutes')) - interval '1 microsecond'),
           count(*) AS open_passes
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND (classid::int, objid::int) = ({PUBLISHING_LOCK})
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_OUTSTANDING_BY_TIME = """
    SELECT greatest(latest, %(start)s), count(*) FROM (
        SELECT max(published_at) AS latest FROM fanline.outstanding(%(name)s)
        WHERE published_at >= %(oldest)s GROUP BY event_id
    ) events
    WHERE latest <= %(until)s GROUP BY 1
"""


@dataclass(frozen=True)
class Round:
    """Some readings of the queues, and then a report from each worker."""

    unqueued: Sequence[int]
    """For each reading before the reports: the events outstanding since, less the queues' depth."""
    least_unqueued: int
    """The same at its lowest, over readings that go on until the last report."""
    in_hand: int
    most_in_hand: int
    failures: int
    """Deliveries that left a worker's hands for another queue."""

    @property
    def not_in_queues(self) -> int:
        # New events make a reading too low. A message between two queues makes it too high.
        return sorted(self.unqueued)[-2]

    @property
    def shortfall(self) -> int:
        if self.failures > _MOST_FAILURES:
            return 0
        # An event that was in no queue at a reading is in hand at the report, or failed between.
        # One that fails over and over would hide a loss each time, but a later reading sees it.
        return max(
            self.not_in_queues - self.in_hand - self.failures,
            self.least_unqueued - self.most_in_hand,
            0,
        )


def borne_out(shortfalls: Sequence[int]) -> int:
    """The largest that a later round found again. One that shrinks was on its way somewhere."""
    return max(
        (found for n, found in enumerate(shortfalls) if found <= max([-1, *shortfalls[n + 1 :]])),
        default=0,
    )


@dataclass(frozen=True)
class _Reading:
    up_to: datetime
    queued: int
    attached: int


class Search:
    def __init__(
        self, db: Connection, broker: Broker, layout: Layout, consumer: ConsumerState
    ) -> None:
        self._db = db
        self._broker = broker
        self._layout = layout
        self._consumer = consumer
        self._most_held: dict[str, int] = {}
        self._piling_up = True

    async def count_lost(self, outstanding: int, oldest: datetime, until: datetime) -> int:
        """Of the events that were just found outstanding, the first published at `oldest`."""
        start = await self._all_queued_up_to()
        where = {"name": self._consumer.name, "start": start, "oldest": oldest, "until": until}
        shortfalls: list[int] = []
        while len(shortfalls) < _ROUNDS:
            before = self._consumer = await find_consumer(self._db, self._consumer.name)
            readings, reported = await self._watch()
            async with linear_snapshot(self._db):
                cursor = await self._db.execute(_OUTSTANDING_BY_TIME, where, prepare=False)
            counts = dict(await cursor.fetchall())
            progressing, outstanding = counts.get(start, 0) < outstanding, counts.get(start, 0)
            found = self._reckon(before, readings, reported, counts, progressing=progressing)
            if not outstanding or found.not_in_queues <= 0:
                return 0
            shortfalls.append(found.shortfall)
            moving = before.outcomes != self._consumer.outcomes
            if len(shortfalls) == 1:
                await self._wait_for_leaders()
            elif shortfalls[-1] == shortfalls[-2] and not (moving and found.most_in_hand):
                break
        return min(borne_out(shortfalls), outstanding)

    async def _watch(self) -> tuple[list[_Reading], set[str]]:
        """Reads until the workers have reported. Returns the readings, and who did report."""
        readings = [await self._read() for _ in range(_READINGS)]
        [(asked,)] = await (await self._db.execute(_NOW)).fetchall()
        deadline = time.monotonic() + _REPORT_SECONDS
        while True:
            self._consumer = await find_consumer(self._db, self._consumer.name)
            reported = {worker.id for worker in self._consumer.workers if worker.seen_at > asked}
            readings.append(await self._read())
            if len(reported) == len(self._consumer.workers) or time.monotonic() > deadline:
                return readings, reported

    async def _read(self) -> _Reading:
        await asyncio.sleep(_READING_GAP_SECONDS)
        broker, layout, name = self._broker, self._layout, self._consumer.name
        set_aside = await self._read_set_aside()
        # In the direction of the flow, so that a message that moves is seen twice and not missed.
        queues = [
            await read_queue(broker, layout.retry_queue(name, tier))
            for tier in self._consumer.retry_tiers_ms
        ]
        up_to = await self._all_queued_up_to()
        lanes = await read_queues(broker, layout, name)
        queues += [*lanes.all, await read_queue(broker, layout.dead)]
        # A replacement moves messages out and then back, so these are read on both sides.
        set_aside += await self._read_set_aside()
        self._piling_up = lanes.backlog > 0
        movers = max((queue.attached for queue in set_aside), default=0)
        queued = sum(queue.ready for queue in (*queues, *set_aside))
        return _Reading(up_to, queued, lanes.attached + movers)

    async def _read_set_aside(self) -> list[QueueDepth]:
        """Where messages wait while their own queue is being replaced."""
        if not await replacements.unfinished(self._db):
            return []
        layout, name = self._layout, self._consumer.name
        own = [layout.retry_queue(name, tier) for tier in self._consumer.retry_tiers_ms]
        own += [layout.lane(name, vip=True), layout.lane(name, vip=False), layout.dead]
        return [await read_queue(self._broker, layout.holding(queue).name) for queue in own]

    async def _all_queued_up_to(self) -> datetime:
        """An open pass's events are in the lanes and not in the log, so it waits for a lull."""
        deadline = time.monotonic() + _LULL_SECONDS * self._piling_up
        while True:
            [(up_to, open_passes)] = await (await self._db.execute(_ALL_QUEUED_UP_TO)).fetchall()
            if not open_passes or time.monotonic() >= deadline:
                return cast(datetime, up_to)
            await asyncio.sleep(_LULL_SECONDS / 50)

    def _reckon(
        self,
        before: ConsumerState,
        readings: list[_Reading],
        reported: set[str],
        counts: dict[datetime, int],
        *,
        progressing: bool,
    ) -> Round:
        after = self._consumer
        unqueued = [
            sum(count for at, count in counts.items() if at <= reading.up_to) - reading.queued
            for reading in readings
        ]
        held = {worker.id: worker.in_flight for worker in after.workers if worker.id in reported}
        if progressing:  # A worker that is still at the old events may have more on its socket.
            held = {worker: FULL_HANDS if count else 0 for worker, count in held.items()}
        # The broker goes on delivering to a frozen worker, whose last report says nothing of that.
        holding_off = after.state != "active" or after.breaker == "open"
        explained = sum(bool(count) or not holding_off for count in held.values())
        silent = max(max(reading.attached for reading in readings) - explained, 0)
        in_hand = most_in_hand = sum(held.values()) + silent * FULL_HANDS
        # Several workers report at different instants, and an event can slip from one to another.
        for worker in (*before.workers, *after.workers):
            self._most_held[worker.id] = max(self._most_held.get(worker.id, 0), worker.in_flight)
        if len(held) > 1:
            most_in_hand = max(in_hand, sum(self._most_held[worker] for worker in held))
        failures = after.failed - before.failed
        return Round(unqueued[:_READINGS], min(unqueued), in_hand, most_in_hand, failures)

    async def _wait_for_leaders(self) -> None:
        """A queue reports 0 while it has no leader, as after a restart. A get waits for one."""
        consumer = self._consumer
        own = await read_queues(self._broker, self._layout, consumer.name, consumer.retry_tiers_ms)
        for queue in (*own.all, await read_queue(self._broker, self._layout.dead)):
            if not (queue.ready or queue.attached or queue.missing):
                channel = await self._broker.channel()
                channel.raw.basic_get(queue.name, lambda *_: None)
                await channel.call(channel.raw.queue_declare, queue.name, passive=True)
                channel.raw.close()  # That gives the message back, if there was one after all.
