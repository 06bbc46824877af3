"""The writer of `attempts`, which has a row for each failure of an event."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_by_index
from fanline.store import expected
from fanline.store.expiry import walking

GIVEN_UP_BY = "Given up by "
"""With an operator's name, the error of a death that was no attempt."""

NOTE_LOST = """
    INSERT INTO fanline.attempts AS known (consumer, event_id, attempt, outcome, next_try_at, error)
    SELECT DISTINCT ON (event_id) %(name)s, event_id, attempt, 'lost', greatest(due_at, now()),
           'It was in no queue, and was sent again.'
    FROM lost ORDER BY event_id
    ON CONFLICT (consumer, event_id, replay_id, attempt, outcome) DO UPDATE
    SET times = known.times + 1, last_at = now(), next_try_at = excluded.next_try_at
"""
"""For a statement that has `lost (event_id, attempt, due_at)`."""

# A lost row costs a needless resend at most, so it is not worth a flush to disk.
_RECORD = f"""
    WITH failed AS MATERIALIZED (
        SELECT * FROM json_to_recordset(%(rows)s::json) AS given (
            event_id text, vip boolean, replay_id bigint, attempt integer, outcome text,
            error text, at float, next_try float, journey text)
        WHERE NOT EXISTS (SELECT FROM fanline.erased WHERE event_id = given.event_id OFFSET 0)
    ), recorded AS (
        INSERT INTO fanline.attempts AS known (
            consumer, event_id, replay_id, attempt, outcome, first_at, last_at, next_try_at, error,
            cause_since)
        SELECT DISTINCT ON (event_id, replay_id, attempt, outcome)
               %(name)s, event_id, replay_id, attempt, outcome, to_timestamp(at),
               to_timestamp(at), to_timestamp(next_try), error, coalesce((
                   SELECT cause_since FROM (
                       SELECT * FROM fanline.attempts WHERE consumer = %(name)s
                       AND event_id = failed.event_id AND outcome <> 'lost'
                       ORDER BY last_at DESC LIMIT 1) last
                   WHERE last.outcome = failed.outcome AND CASE
                       WHEN last.error = failed.error THEN true
                       ELSE fanline.cause_of_failure(last.error)
                            = fanline.cause_of_failure(failed.error) END), now())
        FROM failed ORDER BY event_id, replay_id, attempt, outcome, at DESC
        ON CONFLICT (consumer, event_id, replay_id, attempt, outcome) DO UPDATE
        SET times = known.times + 1, last_at = excluded.last_at,
            next_try_at = excluded.next_try_at, error = excluded.error,
            cause_since = excluded.cause_since
    ), due AS (
        SELECT DISTINCT ON (event_id) event_id, vip, to_timestamp(coalesce(next_try, at)), journey
        FROM failed ORDER BY event_id, at DESC
    ), awaited AS ({expected.SET_DUE})
    SELECT set_config('synchronous_commit', 'off', true)
"""
_LATEST_ERRORS = """
    SELECT id, error FROM unnest(%s::text[]) AS id, LATERAL (
        SELECT error FROM fanline.attempts
        WHERE consumer = %s AND event_id = id AND outcome IN ('retried', 'parked')
        ORDER BY last_at DESC LIMIT 1) latest
"""
_PASSED_ON = """
    SELECT n - 1 FROM unnest(%(ids)s::text[], %(times)s::timestamptz[])
        WITH ORDINALITY AS member (id, since, n)
    WHERE EXISTS (
        SELECT FROM fanline.attempts WHERE consumer = %(name)s AND event_id = member.id
        AND outcome <> 'lost' AND last_at >= since
        UNION ALL SELECT FROM fanline.held WHERE consumer = %(name)s AND event_id = member.id
        OFFSET 0)
"""
_EXPIRE = """
    WITH met AS MATERIALIZED (
        SELECT ctid AS place, consumer, event_id, last_at FROM fanline.attempts
        WHERE (consumer, event_id) > (%(consumer)s, %(event_id)s)
        ORDER BY consumer, event_id FETCH FIRST %(rows)s ROWS WITH TIES
    ), removed AS (
        DELETE FROM fanline.attempts WHERE ctid = ANY(ARRAY(
            SELECT place FROM met WHERE last_at < %(cutoff)s AND NOT EXISTS (
                SELECT FROM fanline.event_log WHERE event_id = met.event_id
                UNION ALL SELECT FROM fanline.dead_letters WHERE event_id = met.event_id
                UNION ALL SELECT FROM fanline.inbox
                WHERE consumer = met.consumer AND event_id = met.event_id
                UNION ALL SELECT FROM fanline.expected
                WHERE consumer = met.consumer AND event_id = met.event_id
                UNION ALL SELECT FROM fanline.held
                WHERE consumer = met.consumer AND event_id = met.event_id OFFSET 0)))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed), (
        SELECT json_build_array(consumer, event_id) FROM met
        ORDER BY consumer, event_id OFFSET %(rows)s - 1 LIMIT 1)
"""
expire = walking(_EXPIRE, consumer="", event_id="")


class Attempt(msgspec.Struct, gc=False):
    event_id: str
    vip: bool
    replay_id: int
    attempt: int
    outcome: Literal["retried", "parked", "dead"]
    error: str
    at: float
    next_try: float | None
    journey: str


async def record(db: Connection, consumer: str, attempts: Sequence[Attempt]) -> None:
    """Also notes in `expected` when each event is due back."""
    await db.execute(_RECORD, {"name": consumer, "rows": msgspec.json.encode(attempts).decode()})


async def latest_errors(db: Connection, consumer: str, ids: list[str]) -> dict[str, str]:
    return dict(await fetch(db, _LATEST_ERRORS, [ids, consumer], prepare=False))


async def passed_on(
    db: Connection, consumer: str, events: Sequence[tuple[str, datetime]]
) -> list[int]:
    """The indexes of those that are held, or have failed since that time."""
    ids, times = map(list, zip(*events, strict=True))
    rows = await fetch_by_index(db, _PASSED_ON, {"name": consumer, "ids": ids, "times": times})
    return [index for (index,) in rows]
