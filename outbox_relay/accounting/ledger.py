"""Reads the unfinished events of a consumer from PostgreSQL, and keeps its watermarks.

The statements are unprepared, since a plan made for an empty table would scan a full one.
`OFFSET 0` keeps each subquery an index probe, in the order in which it is written, and `IS TRUE`
keeps a condition from leading the planner to an index that lacks the event's id.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, LiteralString, cast

from fanline.outbox_relay.accounting.verdict import Candidate, Look, Position
from fanline.outbox_relay.batch import PUBLISHING_LOCK
from fanline.postgres.database import Connection
from fanline.producers.ids import MAX_ID

SETTLING = timedelta(seconds=2)
"""A watermark stays this far behind, for a pass that has begun and does not have its lock yet."""

_BY_INDEX = """
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
    SET LOCAL work_mem = '64MB'; SET LOCAL idle_in_transaction_session_timeout = '20s'
"""
# A row's `published_at` is when its relay's pass began, so a pass that is open holds this back.
_LOGGED_UNTIL = f"""
    SELECT least(now(), min(coalesce(xact_start, now() - interval '2 minutes')))
           - interval '1 microsecond'
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND (classid::int, objid::int) = ({PUBLISHING_LOCK})
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
# A watermark whose row has left the log says nothing of what is there now.
_WATERMARK = """
    SELECT published_at, id FROM fanline.watermarks JOIN fanline.event_log log
    USING (published_at, id) WHERE consumer = %(name)s AND watermarks.vip = %(vip)s
    UNION ALL
    SELECT coalesce(min(since), now()), 0 FROM fanline.subscriptions WHERE consumer = %(name)s
    ORDER BY 1 DESC, 2 DESC LIMIT 1
"""
_ADVANCE = """
    INSERT INTO fanline.watermarks AS mark (consumer, vip, published_at, id)
    SELECT %(name)s, %(vip)s, published_at, id FROM fanline.event_log
    WHERE (published_at, id) <= (%(at)s, %(id)s) ORDER BY published_at DESC, id DESC LIMIT 1
    ON CONFLICT (consumer, vip) DO UPDATE SET published_at = excluded.published_at, id = excluded.id
    WHERE (mark.published_at, mark.id) <> (excluded.published_at, excluded.id)
"""
_END_OF_STEP = """
    SELECT published_at, id FROM fanline.event_log
    WHERE (published_at, id) > (%(after_at)s, %(after_id)s) AND published_at <= %(until)s
    ORDER BY published_at, id OFFSET %(rows)s - 1 LIMIT 1
"""

_OWED = """
    SELECT log.event_id, log.event_type, log.vip, log.published_at, log.id, log.confirmed_at
    FROM fanline.event_log log
    JOIN fanline.subscriptions wanted
      ON wanted.consumer = %(name)s AND wanted.event_type = log.event_type
    WHERE coalesce(log.target = %(name)s, log.published_at >= wanted.since)
"""
_IN_STEP = f"""
    {_OWED} AND log.vip = %(vip)s AND (log.published_at, log.id) > (%(after_at)s, %(after_id)s)
    AND (log.published_at, log.id) <= (%(end_at)s, %(end_id)s) OFFSET 0
"""
_DONE = """EXISTS (
    SELECT FROM fanline.inbox WHERE consumer = %(name)s AND event_id = owed.event_id
    AND coalesce(event_type = owed.event_type, true) OFFSET 0)
"""
_SET_ASIDE = """(
    EXISTS (
        SELECT FROM fanline.dead_letters WHERE consumer = %(name)s AND event_id = owed.event_id
        AND (state = 'open' AND coalesce(event_type = owed.event_type, true)) IS TRUE OFFSET 0)
    OR EXISTS (
        SELECT FROM fanline.withdrawn WHERE consumer = %(name)s AND event_id = owed.event_id
        AND event_type = owed.event_type OFFSET 0)
    OR EXISTS (
        SELECT FROM fanline.held WHERE consumer = %(name)s AND event_id = owed.event_id
        AND (event_type = owed.event_type) IS TRUE OFFSET 0))
"""
_PUBLISHED_AGAIN = """EXISTS (
    SELECT FROM (SELECT * FROM fanline.event_log WHERE event_id = owed.event_id OFFSET 0) later
    WHERE later.event_type = owed.event_type AND coalesce(later.target, %(name)s) = %(name)s
      AND (later.published_at, later.id) > (owed.published_at, owed.id))
"""
# The outbox has no index on the event's id, so this reads all of it once.
_NOT_IN_OUTBOX = """
    EXCEPT SELECT event_id, event_type FROM fanline.outbox
    WHERE coalesce(target, %(name)s) = %(name)s
"""
_UNFINISHED = f"""
    SELECT * FROM ({_IN_STEP}) owed
    WHERE CASE WHEN {_DONE} THEN false ELSE NOT ({_SET_ASIDE} OR {_PUBLISHED_AGAIN} OR EXISTS (
        SELECT FROM fanline.expected WHERE consumer = %(name)s AND event_id = owed.event_id
        AND (due_at >= owed.published_at) IS TRUE OFFSET 0)) END
"""
# One walk of the inbox's index for all the ids, at half the cost of a probe for each.
_NOT_ALL_DONE = f"""
    SELECT 1 FROM (SELECT event_type, array_agg(event_id) AS ids
          FROM ({_IN_STEP}) log GROUP BY 1) owed
    WHERE cardinality(ids) > (
        SELECT count(*) FROM fanline.inbox WHERE consumer = %(name)s AND event_id = ANY(ids)
        AND coalesce(event_type = owed.event_type, true))
"""
_CANDIDATES = f"""
    SELECT event_id, vip, published_at, id, confirmed_at FROM ({_UNFINISHED}) unfinished
    ORDER BY published_at, id
"""
_NOT_IN_HAND = "event_id NOT IN (SELECT unnest(%(in_hand)s::text[]))"
_COUNT_OWED = f"SELECT count(*) FROM ({_IN_STEP}) owed WHERE {_NOT_IN_HAND}"
_COUNT_UNFINISHED = f"""
    SELECT count(*) FROM (
        SELECT event_id, event_type FROM ({_UNFINISHED}) unfinished
        WHERE {_NOT_IN_HAND} {_NOT_IN_OUTBOX}
    ) unsent
"""
_NOT_SENT_AGAIN = f"""
    SELECT event_id, event_type
    FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[]) AS given (at, row_id),
    LATERAL (SELECT event_id, event_type, published_at, id FROM fanline.event_log
             WHERE published_at = at AND id = row_id OFFSET 0) owed
    WHERE NOT {_PUBLISHED_AGAIN} {_NOT_IN_OUTBOX}
"""

# A row is spent once its event is finished, held or published anew, or if no log row could mend it.
_EXPECTED = f"""
    SELECT expected.event_id, expected.vip, owed.published_at, owed.id, owed.confirmed_at,
           due_at, journey, failure.last_at, failure.outcome IS NOT DISTINCT FROM 'dead',
           owed.id IS NULL OR owed.published_at > due_at OR {_DONE} OR {_SET_ASIDE} AS spent
    FROM (SELECT * FROM fanline.expected
          WHERE consumer = %(name)s AND due_at >= %(after_at)s AND due_at < %(before)s
            AND (due_at, event_id) > (%(after_at)s, %(after_id)s)
            AND (%(deaths)s OR NOT EXISTS (
                SELECT FROM fanline.attempts WHERE consumer = %(name)s AND outcome = 'dead'
                AND event_id = expected.event_id AND last_at >= due_at OFFSET 0))
          ORDER BY due_at, event_id LIMIT %(rows)s) expected
    LEFT JOIN LATERAL (
        SELECT * FROM ({_OWED} AND log.event_id = expected.event_id OFFSET 0) copies
        ORDER BY published_at DESC, id DESC LIMIT 1) owed ON true
    LEFT JOIN LATERAL (
        SELECT last_at, outcome FROM fanline.attempts
        WHERE consumer = %(name)s AND event_id = expected.event_id AND outcome <> 'lost'
          AND last_at >= owed.published_at
        ORDER BY last_at DESC LIMIT 1) failure ON true
    ORDER BY due_at, expected.event_id
"""
# A row that a worker has renewed meanwhile stays.
_FORGET = """
    DELETE FROM fanline.expected WHERE ctid = ANY(ARRAY(
        SELECT place FROM unnest(%(events)s::text[], %(dues)s::timestamptz[]) AS given (id, due),
        LATERAL (SELECT ctid AS place FROM fanline.expected
                 WHERE consumer = %(name)s AND event_id = given.id
                   AND (due_at = given.due) IS TRUE FOR UPDATE SKIP LOCKED) found))
"""
_EXPECT = """
    INSERT INTO fanline.expected AS known (consumer, event_id, vip, due_at)
    SELECT %(name)s, id, %(vip)s, now() FROM unnest(%(events)s::text[]) AS id GROUP BY id
    ORDER BY id COLLATE "C"
    ON CONFLICT (consumer, event_id) DO UPDATE SET due_at = greatest(known.due_at, now())
"""


async def logged_until(db: Connection) -> datetime:
    """Every relay's pass that began by this time has ended."""
    [(until,)] = await (await db.execute(_LOGGED_UNTIL)).fetchall()
    return cast(datetime, until)


class Ledger:
    """One consumer's rows."""

    def __init__(self, db: Connection, consumer: str) -> None:
        self.db = db
        self.consumer = consumer

    async def watermark(self, vip: bool) -> Position:
        return Position(*(await self._rows(_WATERMARK, vip=vip))[0])

    async def advance(self, vip: bool, to: Position) -> None:
        await self._rows(_ADVANCE, vip=vip, at=to.published_at, id=to.id)

    async def end_of_step(self, after: Position, until: datetime, rows: int | None) -> Position:
        """That many log rows on. Its id is `MAX_ID` if fewer were published by `until`."""
        where = {"after_at": after.published_at, "after_id": after.id, "until": until}
        found = await self._rows(_END_OF_STEP, **where, rows=rows) if rows else []
        return Position(*found[0]) if found else Position(until, MAX_ID)

    async def candidates(self, vip: bool, after: Position, end: Position) -> list[Candidate]:
        """Those that never left their place in the lane, as far as any row knows. Oldest first."""
        where = _step(vip, after, end)
        if not await self._rows(_NOT_ALL_DONE, **where):
            return []
        return [Candidate(*row) for row in await self._rows(_CANDIDATES, **where)]

    async def surplus(self, vip: bool, after: Position, look: Look, reach: int | None) -> int:
        """By how many the candidates in the next `reach` log rows outnumber the lane's messages."""
        ready = look.lanes[vip].ready
        if reach and ready >= reach:
            return 0
        end = await self.end_of_step(after, look.logged_until, reach)
        where = _step(vip, after, end) | {"in_hand": list(look.in_hand)}
        for count in (_COUNT_OWED, _COUNT_UNFINISHED):  # The first is a cheap upper bound.
            [(events,)] = await self._rows(count, **where)
            if events <= ready:
                return 0
        return int(events - ready)

    async def not_sent_again(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Leaves out those that are in the outbox, or have just come through it."""
        rows = await self._rows(_NOT_SENT_AGAIN, **keys_of(candidates))
        unsent = {event_id for event_id, _ in rows}
        return [candidate for candidate in candidates if candidate.event_id in unsent]

    async def expected(
        self, after: tuple[datetime, str], before: datetime, rows: int, *, deaths: bool
    ) -> list[tuple[Candidate, bool]]:
        """By due time and id, each with whether its row is spent."""
        where = {"after_at": after[0], "after_id": after[1], "before": before, "rows": rows}
        found = await self._rows(_EXPECTED, **where, deaths=deaths)
        return [(Candidate(*row), spent) for *row, spent in found]

    async def forget(self, candidates: Sequence[Candidate]) -> None:
        """Deletes their rows in `expected`."""
        if known := [each for each in candidates if each.due_at]:
            events, dues = [each.event_id for each in known], [each.due_at for each in known]
            await self._rows(_FORGET, events=events, dues=dues)

    async def expect(self, vip: bool, candidates: Sequence[Candidate]) -> None:
        """Gives them rows in `expected`, so that the watermark may pass them."""
        await self._rows(_EXPECT, vip=vip, events=[each.event_id for each in candidates])

    async def _rows(self, statement: LiteralString, **where: Any) -> list[Any]:
        where["name"] = self.consumer
        async with self.db.transaction():
            await self.db.execute(_BY_INDEX, prepare=False)
            cursor = await self.db.execute(statement, where, prepare=False)
            return await cursor.fetchall() if cursor.description is not None else []


def keys_of(candidates: Sequence[Candidate]) -> dict[str, Any]:
    return {
        "times": [each.published_at for each in candidates],
        "ids": [each.id for each in candidates],
    }


def _step(vip: bool, after: Position, end: Position) -> dict[str, Any]:
    names = ("vip", "after_at", "after_id", "end_at", "end_id")
    return dict(zip(names, (vip, *after, *end), strict=True))
