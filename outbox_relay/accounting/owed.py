"""Reads from PostgreSQL which of the events that a consumer is owed are unfinished.

Unlike `fanline.outstanding`, which reads whole tables, these statements cost only what their part
of the log does. They are unprepared, since a plan made for an empty table would scan a full one.
`OFFSET 0` keeps each subquery an index probe, in the order in which it is written, and `IS TRUE`
keeps a condition from leading the planner to an index that lacks the event's id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fanline.event import MAX_BIGINT
from fanline.outbox_relay.accounting.locating import Observation, Unfinished
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_by_index
from fanline.store import expected, watermarks
from fanline.store.event_log import Position

LANES = (True, False)
"""By whether it is the vip one."""

_SETUP = "SET LOCAL work_mem = '64MB'; SET LOCAL idle_in_transaction_session_timeout = '20s'"
_END_OF_STEP = """
    SELECT published_at, id FROM fanline.event_log
    WHERE (published_at, id) > (%(at)s, %(id)s) AND published_at <= %(until)s
    ORDER BY published_at, id OFFSET %(rows)s - 1 LIMIT 1
"""
_STEP = """(
    SELECT * FROM fanline.owed(%(name)s)
    WHERE vip = %(vip)s AND (published_at, id) > (%(after_at)s, %(after_id)s)
      AND (published_at, id) <= (%(end_at)s, %(end_id)s) OFFSET 0) owed
"""

# Conditions on a log row that is called `owed`.
_ITS_ROW = "consumer = %(name)s AND event_id = owed.event_id"
_SAME_TYPE = "coalesce(event_type = owed.event_type, true) IS TRUE"
_FINISHED_OR_HELD = f"""(
    EXISTS (SELECT FROM fanline.inbox WHERE {_ITS_ROW} AND {_SAME_TYPE} OFFSET 0)
    OR EXISTS (SELECT FROM fanline.dead_letters
               WHERE {_ITS_ROW} AND {_SAME_TYPE} AND (state = 'open') IS TRUE OFFSET 0)
    OR EXISTS (SELECT FROM fanline.withdrawn WHERE {_ITS_ROW} AND {_SAME_TYPE} OFFSET 0)
    OR EXISTS (SELECT FROM fanline.held WHERE {_ITS_ROW} AND {_SAME_TYPE} OFFSET 0))
"""
_PUBLISHED_AGAIN = """EXISTS (
    SELECT FROM (SELECT * FROM fanline.event_log WHERE event_id = owed.event_id OFFSET 0) later
    WHERE later.event_type = owed.event_type AND coalesce(later.target, %(name)s) = %(name)s
      AND (later.published_at, later.id) > (owed.published_at, owed.id))
"""
_IN_LANE = f"""
    CASE WHEN {_FINISHED_OR_HELD} OR {_PUBLISHED_AGAIN} THEN false ELSE NOT EXISTS (
        SELECT FROM fanline.expected
        WHERE {_ITS_ROW} AND (due_at >= owed.published_at) IS TRUE OFFSET 0) END
"""
_NOT_IN_HAND = "event_id NOT IN (SELECT unnest(%(in_hand)s::text[]))"
# The outbox has no index on the event's id, so this reads all of it once.
_EXCEPT_OUTBOX = """
    EXCEPT SELECT event_id, event_type FROM fanline.outbox
    WHERE coalesce(target, %(name)s) = %(name)s
"""

# One walk of the inbox's index for all the ids, at half the cost of a probe for each.
_NOT_ALL_DONE = f"""
    SELECT 1 FROM (SELECT event_type, array_agg(event_id) AS ids FROM {_STEP} GROUP BY 1) owed
    WHERE cardinality(ids) > (
        SELECT count(*) FROM fanline.inbox
        WHERE consumer = %(name)s AND event_id = ANY(ids) AND {_SAME_TYPE})
"""
_UNFINISHED = f"""
    SELECT event_id, vip, published_at, id, confirmed_at FROM {_STEP} WHERE {_IN_LANE}
    ORDER BY published_at, id
"""
_COUNT_OWED = f"SELECT count(*) FROM {_STEP} WHERE {_NOT_IN_HAND}"
_COUNT_UNFINISHED = f"""
    SELECT count(*) FROM (
        SELECT event_id, event_type FROM {_STEP} WHERE {_IN_LANE} AND {_NOT_IN_HAND}
        {_EXCEPT_OUTBOX}) unsent
"""
_NOT_SENT_AGAIN = f"""
    SELECT event_id, event_type
    FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[]) AS given (at, row_id),
    LATERAL (SELECT * FROM fanline.event_log WHERE published_at = at AND id = row_id OFFSET 0) owed
    WHERE NOT {_PUBLISHED_AGAIN} {_EXCEPT_OUTBOX}
"""
# A row is spent once its event is finished, held or published anew, or if no log row could mend it.
# A taken row may outlast the publish of its retry by a moment, so it says nothing yet.
_EXPECTED = f"""
    SELECT expected.event_id, expected.vip, owed.published_at, owed.id, owed.confirmed_at,
           due_at, journey, failure.last_at, failure.outcome IS NOT DISTINCT FROM 'dead',
           owed.id IS NULL OR owed.published_at > due_at OR {_FINISHED_OR_HELD} AS spent
    FROM (SELECT * FROM fanline.expected
          WHERE consumer = %(name)s AND due_at >= %(due)s AND due_at < %(before)s
            AND (due_at, event_id) > (%(due)s, %(event)s)
            AND NOT EXISTS (
                SELECT FROM fanline.held WHERE consumer = %(name)s
                AND event_id = expected.event_id AND (taken_by IS NOT NULL) IS TRUE OFFSET 0)
            AND (%(deaths)s OR NOT EXISTS (
                SELECT FROM fanline.attempts WHERE consumer = %(name)s AND outcome = 'dead'
                AND event_id = expected.event_id AND last_at >= due_at OFFSET 0))
          ORDER BY due_at, event_id LIMIT %(rows)s) expected
    LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT * FROM fanline.owed(%(name)s) WHERE event_id = expected.event_id OFFSET 0) copies
        ORDER BY published_at DESC, id DESC LIMIT 1) owed ON true
    LEFT JOIN LATERAL (
        SELECT last_at, outcome FROM fanline.attempts
        WHERE consumer = %(name)s AND event_id = expected.event_id AND outcome <> 'lost'
          AND last_at >= owed.published_at
        ORDER BY last_at DESC LIMIT 1) failure ON true
    ORDER BY due_at, expected.event_id
"""


@dataclass(frozen=True)
class OwedEvents:
    db: Connection
    consumer: str

    async def run(self, statement: str, **values: Any) -> list[Any]:
        """Runs the statement by index, with the consumer as `name`, and returns its rows."""
        return await fetch_by_index(self.db, statement, values | {"name": self.consumer}, _SETUP)

    async def watermark(self, vip: bool) -> Position:
        [row] = await self.run(watermarks.READ, vip=vip)
        return Position(*row)

    async def advance(self, vip: bool, to: Position) -> None:
        await self.run(watermarks.ADVANCE, vip=vip, at=to.published_at, id=to.id)

    async def end_of_step(self, after: Position, until: datetime, rows: int | None) -> Position:
        """That many log rows on. Its id is `MAX_BIGINT` if fewer were published by `until`."""
        where = {"at": after.published_at, "id": after.id, "until": until}
        found = await self.run(_END_OF_STEP, **where, rows=rows) if rows else []
        return Position(*found[0]) if found else Position(until, MAX_BIGINT)

    async def unfinished(self, vip: bool, after: Position, end: Position) -> list[Unfinished]:
        """Those that never left their place in the lane, as far as any row knows. Oldest first."""
        step = _step(vip, after, end)
        if not await self.run(_NOT_ALL_DONE, **step):
            return []
        return [Unfinished(*row) for row in await self.run(_UNFINISHED, **step)]

    async def surplus(self, vip: bool, after: Position, seen: Observation, rows: int | None) -> int:
        """By how many the unfinished events in the next `rows` outnumber the lane's messages."""
        ready = seen.lanes[vip].ready
        if rows and ready >= rows:
            return 0
        step = _step(vip, after, await self.end_of_step(after, seen.logged_until, rows))
        for count in (_COUNT_OWED, _COUNT_UNFINISHED):  # The first is a cheap upper bound.
            [(events,)] = await self.run(count, **step, in_hand=list(seen.in_hand))
            if events <= ready:
                return 0
        return int(events - ready)

    async def not_sent_again(self, events: Sequence[Unfinished]) -> list[Unfinished]:
        """Leaves out those that are in the outbox, or have just come through it."""
        unsent = {event_id for event_id, _ in await self.run(_NOT_SENT_AGAIN, **keys_of(events))}
        return [event for event in events if event.event_id in unsent]

    async def expected(
        self, after: tuple[datetime, str], before: datetime, rows: int, *, deaths: bool
    ) -> list[tuple[Unfinished, bool]]:
        """Those in `expected`, by due time and id, each with whether its row is spent."""
        where = {"due": after[0], "event": after[1], "before": before}
        found = await self.run(_EXPECTED, **where, rows=rows, deaths=deaths)
        return [(Unfinished(*row), spent) for *row, spent in found]

    async def stop_expecting(self, events: Sequence[Unfinished]) -> None:
        if known := [event for event in events if event.due_at]:
            ids, dues = [event.event_id for event in known], [event.due_at for event in known]
            await self.run(expected.FORGET_UNCHANGED, events=ids, dues=dues)


def keys_of(events: Sequence[Unfinished]) -> dict[str, Any]:
    return {"times": [each.published_at for each in events], "ids": [each.id for each in events]}


def _step(vip: bool, after: Position, end: Position) -> dict[str, Any]:
    names = ("vip", "after_at", "after_id", "end_at", "end_id")
    return dict(zip(names, (vip, *after, *end), strict=True))
