"""Writes `dead_letters`, and `withdrawn`: the events that a person has taken from a consumer.

There is one letter for each consumer, event id and type. A foreign message's has `wire`, and no
consumer. The SQL fragments call a row `letter`.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import psycopg
from psycopg.pq import TransactionStatus

from fanline.event import FROM
from fanline.headers import RESERVED
from fanline.postgres import queries
from fanline.postgres.database import Connection
from fanline.postgres.queries import read_committed
from fanline.retry_state import REPLAY_HEADER
from fanline.sources import plain_names
from fanline.splitting import split
from fanline.store import dead_letter_actions, inbox, outbox
from fanline.store.dead_letter_actions import Action
from fanline.store.expiry import old_rows

Item = TypeVar("Item")
TAG_LENGTH = 16
"""Of what follows ` #` in a foreign letter's id, since messages may share theirs."""
_BAD_VALUE = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.StatementTooComplex,
)

_INBOX_ID = "fanline.inbox WHERE consumer = letter.consumer AND event_id = letter.event_id"
# The row of the letter's own event. Another type under the same id is another event.
INBOX_ROW = f"""{_INBOX_ID}
    AND coalesce(inbox.event_type = letter.event_type, letter.reason <> 'id_reused')"""
# Its id is another event's, so a worker would refuse it.
NEEDS_NEW_ID = f"""(letter.reason = 'id_reused' AND letter.former_event_id IS NULL OR EXISTS (
    SELECT FROM {_INBOX_ID}
    AND inbox.event_type <> letter.event_type AND NOT discarded OFFSET 0))"""
# Done outranks dead, and a late copy can succeed at any time, so every query asks the inbox.
# OFFSET 0 makes it ask row by row. The planner expects a join to leave no letter, and would join
# both tables whole for every page.
IS_OPEN = f"letter.state = 'open' AND NOT EXISTS (SELECT FROM {INBOX_ROW} OFFSET 0)"
_RESOLUTION = "CASE WHEN discarded THEN 'discarded' ELSE 'done' END"
STATE = f"coalesce((SELECT {_RESOLUTION} FROM {INBOX_ROW} AND letter.state = 'open'), letter.state)"
WAS_COUNTED = "(letter.changed_at > %(as_of)s) IS NOT TRUE"
# A batch is chosen outside the lock, so each change checks its rows again.
_IN_BATCH = f"letter.id = ANY(%(batch)b::bigint[]) AND {WAS_COUNTED}"
_NOTE_ACTION = "action_ids = letter.action_ids || %(action)s::bigint"
_WITHDRAW = "INSERT INTO fanline.withdrawn (consumer, event_id, event_type)"

# Writers meet the same rows in different orders, so they take turns, a batch each. The timeout
# frees the lock of one that is frozen. Scans are ruled out because each batch goes by key, and
# the statistics may be from before a burst.
_TAKE_TURNS = "SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('dead letters'))"
_LOCK = f"""
    SET LOCAL idle_in_transaction_session_timeout = '15s';
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    {_TAKE_TURNS}
"""
# Only a death that came after the replay reopens a letter: the replayed copy's own, known by its
# header whatever the clocks say, or a later one of any copy, since a worker may merge the two.
# The row keeps its body, which may have been edited.
_ADD = f"""
    WITH arrived AS MATERIALIZED (
        SELECT letter.*, coalesce(dead_at, now()) AS died_at,
               (SELECT {_RESOLUTION} FROM {INBOX_ROW}) AS resolution
        FROM ROWS FROM (
            json_to_recordset(convert_from(%(rows)b, 'UTF8')::json) AS (
                consumer text, event_id text, event_type text, vip boolean, reason text,
                error_type text, error text, place text, traceback text, attempts integer,
                history jsonb, dead_at timestamptz, replay_id bigint, headers jsonb,
                properties jsonb, fingerprint text, occurred_at timestamptz, data_from integer,
                data_bytes integer, flaw text, reference json, head text, key text, seq bigint,
                wire text, queue text, archived_from text, exchange text, routing_key text)
        ) WITH ORDINALITY letter
        WHERE NOT EXISTS (
            SELECT FROM fanline.withdrawn WHERE consumer = letter.consumer
               AND event_id = letter.event_id AND event_type = letter.event_type
            UNION ALL SELECT FROM fanline.erased WHERE event_id = letter.event_id
            UNION ALL SELECT FROM fanline.erased
            WHERE wire IS NOT NULL AND event_id = left(letter.event_id, -{TAG_LENGTH + 2}) OFFSET 0)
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
        state, resolved_at, key, seq, wire, queue, archived_from, exchange, routing_key,
        body, data_from, data_bytes, flaw)
    SELECT consumer, event_id, event_type, vip, reason, error_type, error, place, traceback,
           attempts, history, replay_id, headers, properties, fingerprint, occurred_at, died_at,
           died_at, coalesce(resolution, 'open'), CASE WHEN resolution IS NOT NULL THEN now() END,
           key, seq, decode(wire, 'base64'), queue, archived_from, exchange,
           decode(routing_key, 'base64'),
           coalesce(opening || payload || '}}'::bytea,
                    substring(%(bodies)b FROM (%(starts)b::integer[])[ordinality]
                              FOR (%(sizes)b::integer[])[ordinality])),
           CASE WHEN payload IS NULL THEN data_from ELSE length(opening) + 1 END,
           coalesce(length(payload), data_bytes), CASE WHEN payload IS NULL THEN flaw END
    FROM arrived, LATERAL (
        SELECT convert_to(head, 'UTF8') AS opening, CASE WHEN reference IS NOT NULL THEN convert_to(
            fanline.referenced_payload((reference ->> 'row')::bigint, event_id)::text, 'UTF8'
        ) END AS payload OFFSET 0) referenced
    ON CONFLICT DO NOTHING RETURNING id
"""
# It takes all from the message, so that nothing is lost if that only resembles the one replayed.
_REOPEN = """
    UPDATE fanline.dead_letters letter
    SET state = 'open', resolved_at = NULL, opened_at = clock_timestamp(), dead_at = now(),
        event_id = new.event_id, event_type = new.event_type, reason = new.reason,
        error_type = new.error_type, error = new.error, place = new.place,
        traceback = new.traceback, headers = new.headers, properties = new.properties,
        fingerprint = new.fingerprint, wire = decode(new.wire, 'base64'), body = %(body)b,
        queue = coalesce(new.queue, letter.queue), archived_from = new.archived_from,
        exchange = new.exchange, routing_key = decode(new.routing_key, 'base64')
    FROM json_to_record(convert_from(%(row)b, 'UTF8')::json) AS new (
        event_id text, event_type text, reason text, error_type text, error text, place text,
        traceback text, headers jsonb, properties jsonb, fingerprint text, wire text, queue text,
        archived_from text, exchange text, routing_key text)
    WHERE id = %(id)s AND NOT EXISTS (
        SELECT FROM fanline.dead_letters WHERE fingerprint = new.fingerprint AND id <> %(id)s)
    RETURNING id
"""
_RETURNED = f"""
    UPDATE fanline.dead_letters letter
    SET state = 'replayed', resolved_at = clock_timestamp(), replays = replays + 1,
        replay_id = %(action)s, likeness = sent.likeness, {_NOTE_ACTION}
    FROM unnest(%(ids)b::bigint[], %(likenesses)b::text[]) sent (id, likeness)
    WHERE letter.id = sent.id
"""
_MARK_DONE = f"""
    UPDATE fanline.dead_letters letter
    SET (state, resolved_at) = (SELECT {_RESOLUTION}, done_at FROM {INBOX_ROW})
    WHERE id = ANY(%s::bigint[]) AND state = 'open' AND EXISTS (SELECT FROM {INBOX_ROW})
"""
# The outbox takes 8,192 bytes of headers, and the replay's own needs 52 of them. Another
# publisher's may not all fit, and the largest are left out then.
_REPLAYED_EVENTS = f"""
    SELECT event_id, event_type, coalesce(occurred_at, first_dead_at) AS occurred_at,
           convert_from(substring(body FROM data_from FOR data_bytes), 'UTF8')::json AS payload,
           key, seq, consumer AS target, vip,
           jsonb_build_object('{REPLAY_HEADER}', replay_id::text) || (
               SELECT coalesce(jsonb_object_agg(key, value), '{{}}') FROM (
                   SELECT *, sum(size) OVER (ORDER BY size, key) AS total
                   FROM jsonb_each(headers),
                        octet_length(concat(to_json(key), ': ', value, ', ')) size
                   WHERE key !~ '{RESERVED}' AND jsonb_typeof(value) NOT IN ('object', 'array')
               ) carried WHERE total <= 8140) AS headers
    FROM replayed ORDER BY id
"""
# The change of state and the outbox row are one statement, so nothing is sent twice or dropped.
# A discarded event of another type gives up its inbox row, which would bar this one too.
_REPLAY = f"""
    WITH replayed AS (
        UPDATE fanline.dead_letters letter
        SET state = 'replayed', resolved_at = clock_timestamp(), replays = replays + 1,
            replay_id = %(action)s, {_NOTE_ACTION}
        WHERE {_IN_BATCH} AND {IS_OPEN} RETURNING *
    ), freed AS ({inbox.FREE_IDS}), withdrawn AS (
        {_WITHDRAW} SELECT consumer, event_id, event_type FROM freed ON CONFLICT DO NOTHING
    ), queued AS ({outbox.requeue(_REPLAYED_EVENTS)})
    SELECT id FROM replayed
"""
# The inbox row makes a late copy change nothing. A reused id is left to its owner.
_BAR_COPIES = f"""
    WITH barred AS (
        SELECT consumer, event_id, event_type FROM fanline.dead_letters letter
        WHERE {_IN_BATCH} AND state = 'open'
          AND (consumer, event_id) IS NOT NULL AND reason <> 'id_reused'
    ) {inbox.DISCARD}
"""
_DISCARD = f"""
    WITH given_up AS (
        UPDATE fanline.dead_letters letter
        SET state = 'discarded', resolved_at = now(), {_NOTE_ACTION}
        WHERE {_IN_BATCH} AND state = 'open'
          AND NOT EXISTS (SELECT FROM {INBOX_ROW} AND NOT discarded OFFSET 0)
        RETURNING id, consumer, event_id, event_type, reason
    ), withdrawn AS (
        {_WITHDRAW} SELECT consumer, event_id, event_type FROM given_up letter
        WHERE (consumer, event_id) IS NOT NULL AND NOT EXISTS (SELECT FROM {INBOX_ROW} OFFSET 0)
        ON CONFLICT DO NOTHING
    )
    SELECT id FROM given_up
"""
_OPEN_KEYS = """
    SELECT 0 FROM (
        SELECT name, json_agg(key)::text AS keys FROM fanline.dead_letters letter
        JOIN fanline.consumers ON coalesce(consumer = name, true) AND ordered
        WHERE id = ANY(%(batch)b::bigint[]) AND key IS NOT NULL GROUP BY name ORDER BY name
    ) given_up, fanline.open_keys(name, keys)
"""
_PURGE = f"""
    DELETE FROM fanline.dead_letters letter WHERE {_IN_BATCH} AND state <> 'open' RETURNING id
"""
# The digest keeps it from overwriting an edit that somebody made meanwhile. With another id or
# type it is another event, and the one that died is withdrawn, or that would count as lost.
_EDIT = f"""
    WITH saved AS (
        UPDATE fanline.dead_letters letter
        SET original_body = nullif(coalesce(original_body, letter.body),
                                   decode(new.body, 'base64')),
            body = decode(new.body, 'base64'), event_id = new.event_id, event_type = new.event_type,
            former_event_id = CASE WHEN NOT was.never_sent THEN
                nullif(coalesce(letter.former_event_id, letter.event_id), new.event_id) END,
            occurred_at = new.occurred_at, data_from = new.data_from, data_bytes = new.data_bytes,
            flaw = new.flaw, {_NOTE_ACTION}
        FROM json_to_recordset(convert_from(%(batch)b, 'UTF8')::json) AS new (
            id bigint, digest text, body text, event_id text, event_type text,
            occurred_at timestamptz, data_from integer, data_bytes integer, flaw text
        ), LATERAL (
            SELECT event_id, event_type, former_event_id,
                   fingerprint IS NOT NULL AND replays = 0 AS never_sent
            FROM fanline.dead_letters WHERE id = new.id OFFSET 0) was
        WHERE letter.id = new.id AND {IS_OPEN} AND {WAS_COUNTED}
          AND sha256(letter.body) = decode(new.digest, 'base64')
        RETURNING letter.id, letter.consumer, letter.event_id, letter.event_type,
                  was.event_id AS old_id, was.event_type AS old_type,
                  was.former_event_id IS NULL AND was.event_id IS NOT NULL AND NOT never_sent
                  AS died_under_old_id
    ), renamed AS (
        SELECT * FROM saved
        WHERE consumer IS NOT NULL AND (old_id, old_type) IS DISTINCT FROM (event_id, event_type)
    ), withdrawn AS (
        {_WITHDRAW} SELECT consumer, old_id, old_type FROM renamed WHERE died_under_old_id
        ON CONFLICT DO NOTHING
    ), taken_back AS (
        DELETE FROM fanline.withdrawn WHERE (consumer, event_id, event_type) IN (
            SELECT consumer, event_id, event_type FROM renamed)
    )
    SELECT id FROM saved
"""
_OF_EVENTS = """
    SELECT id FROM fanline.dead_letters WHERE event_id = ANY(%(ids)b::text[])
    UNION SELECT id FROM fanline.dead_letters WHERE former_event_id = ANY(%(ids)b::text[])
"""
_ERASE = """
    DELETE FROM fanline.dead_letters WHERE id = ANY(%(batch)b::bigint[])
    RETURNING id, event_id, event_type, action_ids
"""
_EXPIRE = """
    DELETE FROM fanline.dead_letters WHERE state <> 'open' AND id = ANY(ARRAY(
        SELECT id FROM fanline.dead_letters WHERE state <> 'open' AND resolved_at < %s
        ORDER BY resolved_at LIMIT %s))
"""
_WITHDRAWN_LONG_AGO = """withdrawn_at < %(cutoff)s AND NOT EXISTS (
    SELECT FROM fanline.event_log WHERE event_id = withdrawn.event_id
    UNION ALL SELECT FROM fanline.dead_letters WHERE event_id = withdrawn.event_id OFFSET 0)"""
expire_withdrawn = old_rows("withdrawn", _WITHDRAWN_LONG_AGO)


fetch = partial(queries.fetch, prepare=False, binary=True)
"""Unprepared, since the best plan depends on the filters, and a burst changes the table."""


@asynccontextmanager
async def locked(db: Connection) -> AsyncIterator[None]:
    """A transaction in which nobody else archives or resolves letters.

    Inside a caller's, it leaves the settings alone, and the lock lasts until that one ends.
    """
    is_nested = db.info.transaction_status != TransactionStatus.IDLE
    async with db.transaction() if is_nested else read_committed(db, _LOCK):
        if is_nested:
            await db.execute(_TAKE_TURNS)
        yield


async def in_parts(
    write: Callable[[list[Item]], Awaitable[list[int]]],
    batch: list[Item],
    on_refused: Callable[[Item, psycopg.Error], object],
) -> list[int]:
    """Calls `write`, and splits the batch until each item that PostgreSQL refuses stands alone."""
    try:
        return await write(batch)
    except _BAD_VALUE as error:
        if len(batch) == 1:
            on_refused(batch[0], error)
            return []
    return [done for part, _ in split(batch) for done in await in_parts(write, part, on_refused)]


async def add(db: Connection, batch: Sequence[tuple[object, bytes]]) -> list[int]:
    """Takes rows with their bodies. Adding one again changes nothing."""
    rows, bodies = zip(*batch, strict=True)
    sizes = list(map(len, bodies))
    # The bodies go as one value: an array of them would be copied several times on its way.
    values = {"rows": msgspec.json.encode(rows), "bodies": b"".join(bodies), "sizes": sizes}
    async with locked(db):
        added = await fetch(db, _ADD, values | {"starts": list(accumulate(sizes, initial=1))})
    return [letter_id for (letter_id,) in added]


async def reopen(db: Connection, letter_id: int, row: object, body: bytes) -> bool:
    """Of a foreign letter, inside `locked`. False if another letter has this very death."""
    values = {"id": letter_id, "row": msgspec.json.encode(row), "body": body}
    return bool(await fetch(db, _REOPEN, values))


async def mark_returned(db: Connection, action: Action, likenesses: dict[int, str]) -> None:
    """Inside the `locked` in which these foreign letters were read and published."""
    values = {"ids": list(likenesses), "likenesses": list(likenesses.values())}
    await fetch(db, _RETURNED, values | {"action": await action.id(db)})
    await action.record(db, len(likenesses))


async def erase(db: Connection, event_ids: list[str]) -> int:
    """`erase_letters` for all the letters of these stored ids."""
    async with locked(db):
        found = await fetch(db, _OF_EVENTS, {"ids": event_ids})
        plain = [event_id.rpartition(FROM)[0] for event_id in event_ids if FROM in event_id]
        await dead_letter_actions.forget(db, [], event_ids + plain)
        return await erase_letters(db, [letter_id for (letter_id,) in found])


async def erase_letters(db: Connection, letter_ids: list[int]) -> int:
    """Deletes them in any state, and what the history says of them. Returns how many.

    An open one is discarded first, or it would hold its key, and its event would count as lost.
    It joins the caller's transaction, if there is one.
    """
    values = {"batch": letter_ids, "as_of": None, "action": 0}
    async with locked(db):
        for statement in (_BAR_COPIES, _OPEN_KEYS, _DISCARD, _ERASE):
            erased = await fetch(db, statement, values)
        names = {name for row in erased for name in (row[0], row[1], plain_names(*row[1:3])[0])}
        actions = {action for *_, action_ids in erased for action in action_ids}
        await dead_letter_actions.forget(db, list(actions), [str(name) for name in names if name])
    return len(erased)


async def mark_done(db: Connection, ids: list[int]) -> None:
    """Copies what the inbox says into the `state` of these letters."""
    async with locked(db):
        await db.execute(_MARK_DONE, [ids], prepare=False)


async def expire(db: Connection, resolved_before: datetime, limit: int = 5000) -> int:
    """Deletes up to `limit` letters that were resolved before that time, and returns how many."""
    async with locked(db):
        return (await db.execute(_EXPIRE, [resolved_before, limit], prepare=False)).rowcount


async def _change(sql: list[str], db: Connection, action: Action, batch: object) -> list[int]:
    """Returns the ids that it changed. Somebody else may have resolved the others."""
    values = {"action": await action.id(db), "as_of": action.as_of, "batch": batch}
    async with locked(db):
        for statement in sql:
            changed = [letter_id for (letter_id,) in await fetch(db, statement, values)]
        await action.record(db, len(changed))
    return changed


replay = partial(_change, [_REPLAY])
discard = partial(_change, [_BAR_COPIES, _OPEN_KEYS, _DISCARD])
purge = partial(_change, [_PURGE])


async def edit(db: Connection, action: Action, rows: list[dict[str, Any]]) -> list[int]:
    return await _change([_EDIT], db, action, msgspec.json.encode(rows))
