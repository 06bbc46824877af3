"""Writes what arrives into `dead_letters`: one row for each consumer, event id and type."""

import hashlib
from collections.abc import Sequence

import msgspec
import psycopg

from fanline.dead_letters.actions import turn
from fanline.dead_letters.arrivals import Arrival
from fanline.dead_letters.selection import INBOX_ROW
from fanline.postgres.database import Connection
from fanline.producers.ids import MAX_ID
from fanline.text import one_line

BAD_VALUE = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.StatementTooComplex,
)

# Only a death that came after the replay reopens a letter: the replayed copy's own, known by its
# header whatever the clocks say, or a later one of any copy, since a worker may merge the two.
# The row keeps its body, which may have been edited.
_STORE = f"""
    WITH arrived AS MATERIALIZED (
        SELECT letter.*, coalesce(dead_at, now()) AS died_at, (
            SELECT CASE WHEN discarded THEN 'discarded' ELSE 'done' END FROM {INBOX_ROW}
        ) AS resolution
        FROM ROWS FROM (
            json_to_recordset(convert_from(%(rows)b, 'UTF8')::json) AS (
                consumer text, event_id text, event_type text, vip boolean, reason text,
                error_type text, error text, place text, traceback text, attempts integer,
                history jsonb, dead_at timestamptz, replay_id bigint, headers jsonb,
                properties jsonb, fingerprint text, occurred_at timestamptz, data_from integer,
                data_bytes integer, flaw text, reference json, head text)
        ) WITH ORDINALITY letter
        WHERE NOT EXISTS (
            SELECT FROM fanline.withdrawn WHERE consumer = letter.consumer
               AND event_id = letter.event_id AND event_type = letter.event_type OFFSET 0)
    ), reopened AS (
        UPDATE fanline.dead_letters letter
        SET state = 'open', resolved_at = NULL, opened_at = clock_timestamp(), dead_at = died_at,
            reason = arrived.reason, error_type = arrived.error_type, error = arrived.error,
            place = arrived.place, traceback = arrived.traceback, attempts = arrived.attempts,
            history = arrived.history, headers = arrived.headers, former_event_id = NULL
        FROM arrived, LATERAL (
            SELECT id FROM fanline.dead_letters
            WHERE event_id = arrived.event_id AND consumer IS NOT DISTINCT FROM arrived.consumer
              AND event_type = arrived.event_type
            OFFSET 0) known
        WHERE letter.id = known.id AND letter.state <> 'open' AND resolution IS NULL
          AND (arrived.replay_id = letter.replay_id
               OR arrived.dead_at > greatest(letter.dead_at, letter.resolved_at))
    )
    INSERT INTO fanline.dead_letters (
        consumer, event_id, event_type, vip, reason, error_type, error, place, traceback, attempts,
        history, replay_id, headers, properties, fingerprint, occurred_at, dead_at, first_dead_at,
        state, resolved_at, body, data_from, data_bytes, flaw)
    SELECT consumer, event_id, event_type, vip, reason, error_type, error, place, traceback,
           attempts, history, replay_id, headers, properties, fingerprint, occurred_at, died_at,
           died_at, coalesce(resolution, 'open'), CASE WHEN resolution IS NOT NULL THEN now() END,
           coalesce(opening || payload || '}}'::bytea,
                    substring(%(bodies)b FROM (%(starts)b::integer[])[ordinality]
                              FOR (%(sizes)b::integer[])[ordinality])),
           CASE WHEN payload IS NULL THEN data_from ELSE length(opening) + 1 END,
           coalesce(length(payload), data_bytes), CASE WHEN payload IS NULL THEN flaw END
    FROM arrived, LATERAL (
        SELECT convert_to(head, 'UTF8') AS opening, CASE WHEN reference IS NOT NULL THEN convert_to(
            fanline.referenced_payload((reference ->> 'row')::bigint, event_id)::text, 'UTF8'
        ) END AS payload OFFSET 0) referenced
    ON CONFLICT DO NOTHING
"""
_FIND_DONE = f"""
    SELECT count(*), min(id), array_agg(id) FILTER (WHERE (SELECT true FROM {INBOX_ROW}))
    FROM (SELECT id, consumer, event_id, event_type, reason FROM fanline.dead_letters
          WHERE state = 'open' AND id < %s ORDER BY id DESC LIMIT %s) letter
"""
_FIND_ALL_DONE = f"""
    SELECT id FROM fanline.dead_letters letter
    WHERE state = 'open' AND EXISTS (SELECT FROM {INBOX_ROW}) LIMIT %s
"""
_MARK_DONE = f"""
    UPDATE fanline.dead_letters letter
    SET (state, resolved_at) = (
        SELECT CASE WHEN discarded THEN 'discarded' ELSE 'done' END, done_at FROM {INBOX_ROW})
    WHERE id = ANY(%s::bigint[]) AND state = 'open' AND EXISTS (SELECT FROM {INBOX_ROW})
"""


async def store(db: Connection, batch: Sequence[tuple[Arrival, bytes]]) -> None:
    """Commits all of them. Storing one again changes nothing."""
    try:
        await _insert(db, batch)
    except BAD_VALUE as error:
        if len(batch) > 1:
            await store(db, batch[: len(batch) // 2])
            await store(db, batch[len(batch) // 2 :])
            return
        # Its bytes can always be stored, and it must not hold up the queue.
        ((_, body),) = batch
        why = f"PostgreSQL refused what it carries: {one_line(error.diag.message_primary)}."
        bare = Arrival(error=why, flaw=why, fingerprint=hashlib.sha256(body).hexdigest())
        await _insert(db, [(bare, body)])


async def _insert(db: Connection, batch: Sequence[tuple[Arrival, bytes]]) -> None:
    # The bodies go as one value: an array of them would be copied several times on its way.
    starts, sizes, start = [], [], 1
    for _, body in batch:
        starts.append(start)
        sizes.append(len(body))
        start += len(body)
    values = {
        "rows": msgspec.json.encode([arrival for arrival, _ in batch]),
        "bodies": b"".join([body for _, body in batch]),
        "starts": starts,
        "sizes": sizes,
    }
    async with turn(db):
        await db.execute(_STORE, values, prepare=False)


async def mark_done(db: Connection, before: int | None = None, limit: int = 5000) -> int | None:
    """Closes the letters whose event a late copy has completed, among the newest `limit` open ones.

    Returns the `before` with which to go on, or None after the oldest.
    """
    cursor = await db.execute(_FIND_DONE, [before or MAX_ID, limit], prepare=False)
    ((seen, oldest, done),) = await cursor.fetchall()
    if done:
        async with turn(db):
            await db.execute(_MARK_DONE, [done], prepare=False)
    return int(oldest) if seen == limit else None


async def mark_all_done(db: Connection, batch: int = 50_000) -> None:
    """`mark_done` for the whole table, where one join is quicker than a look-up for each letter."""
    while rows := await (await db.execute(_FIND_ALL_DONE, [batch], prepare=False)).fetchall():
        async with turn(db):
            await db.execute(_MARK_DONE, [[letter_id for (letter_id,) in rows]], prepare=False)
        if len(rows) < batch:
            return
