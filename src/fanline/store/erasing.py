"""Writes `erased`, and takes those events' data out of every table. Like a rename, it writes many.

An erased event leaves its id, its type and its times. Its inbox rows keep a copy in the broker from
running, and its row in `erased` keeps one from being held, retried or archived.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from fanline.event import FROM
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, read_committed
from fanline.store import dead_letters, inbox, outbox
from fanline.store.expiry import old_rows

ERASED = "[erased]"
# Of two errors of one time, a breaker's workers keep the greater. This one is above any in ASCII.
_ERASED_IN_BREAKER = "«erased»"
NOBODY = "fanline.erased"
"""The target of an erased event's rows in the log. No consumer can have this name."""

# Without a consumer there is no inbox row to say that the lanes have passed the event.
expire = old_rows(
    "erased",
    """erased_at < %(cutoff)s AND finished AND NOT EXISTS (
        SELECT FROM fanline.event_log WHERE event_id = erased.event_id
        UNION ALL SELECT FROM fanline.inbox WHERE event_id = erased.event_id
        AND consumer = ANY(ARRAY(SELECT name FROM fanline.consumers)) OFFSET 0)""",
    keep_at_least=timedelta(days=30),
)

_NAMED = "event_id = ANY(%(ids)s::text[])"
_ITS_ROWS = f"consumer = ANY(ARRAY(SELECT name FROM fanline.consumers)) AND {_NAMED}"
_COPIES = f"""
    SELECT event_id, event_type, target, key FROM fanline.outbox WHERE {_NAMED}
    UNION SELECT event_id, event_type, target, key FROM fanline.event_log WHERE {_NAMED}
    UNION SELECT event_id, event_type, consumer, key FROM fanline.dead_letters
          WHERE {_NAMED} AND wire IS NULL
    UNION SELECT event_id, event_type, consumer, NULL FROM fanline.held WHERE {_ITS_ROWS}
"""
_NAMES = f"SELECT DISTINCT event_id, event_type, key FROM ({_COPIES}) copies"
_MARK = f"""
    WITH marked AS (
        INSERT INTO fanline.erased (event_id, actor) SELECT unnest(%(ids)s::text[]), %(actor)s
        ON CONFLICT (event_id) DO UPDATE
        SET erased_at = now(), actor = excluded.actor, finished = false
    ), barred AS (
        SELECT DISTINCT ON (consumer, event_id) consumer, event_id, event_type
        FROM ({_COPIES}) copies JOIN fanline.subscriptions USING (event_type)
        WHERE coalesce(target = consumer, true)
    ) {inbox.DISCARD}
"""
_UNFINISHED = "SELECT event_id FROM fanline.erased WHERE NOT finished"
_FINISH = f"UPDATE fanline.erased SET finished = true WHERE {_NAMED}"
_RECEIVED = f"SELECT event_id, unnest(services) FROM fanline.erased WHERE {_NAMED}"
_FAILED_IN = f"SELECT DISTINCT unnest(failed_in) FROM fanline.erased WHERE {_NAMED}"
_NOTE_RECEIVED = """
    UPDATE fanline.erased SET services = ARRAY(SELECT DISTINCT unnest(services || names))
    FROM (SELECT id, array_agg(name) AS names
          FROM unnest(%(ids)s::text[], %(names)s::text[]) AS given (id, name) GROUP BY id) received
    WHERE event_id = id
"""

_DROP_FAILURES = f"""
    WITH awaited AS (DELETE FROM fanline.expected WHERE {_ITS_ROWS}),
    failed AS (DELETE FROM fanline.attempts WHERE {_ITS_ROWS} RETURNING event_id, consumer)
    UPDATE fanline.erased SET failed_in = ARRAY(SELECT DISTINCT unnest(failed_in || names))
    FROM (SELECT event_id, array_agg(consumer COLLATE "default") AS names FROM (
              TABLE failed UNION
              SELECT event_id, consumer FROM fanline.dead_letters
              WHERE {_NAMED} AND consumer IS NOT NULL) each GROUP BY event_id) failures
    WHERE erased.event_id = failures.event_id
"""
_DROP_OTHERS = (
    f"DELETE FROM fanline.orphans WHERE {_NAMED}",
    "DELETE FROM fanline.task_results WHERE id = ANY(%(ids)s::text[])",
    "SELECT fanline.lock_jobs()",
    # A run whose event never comes would hold up its job for ever.
    f"""UPDATE fanline.job_runs
        SET checkpoint = NULL, error = CASE WHEN status <> 'succeeded' THEN '{ERASED}' END,
            status = CASE status WHEN 'succeeded' THEN status ELSE 'discarded' END,
            has_turn = false, finished_at = coalesce(finished_at, now())
        WHERE {_NAMED}""",
)
_DROP_HELD = """
    SELECT count(*) FROM (SELECT name FROM fanline.consumers ORDER BY name) known,
    fanline.remove_held(name, %(ids)s::text[], true)
"""
# The timers first, as whoever replaces or cancels one locks them.
_DROP_TIMERS = f"""
    DELETE FROM fanline.timers
    WHERE name = ANY(ARRAY(SELECT timer FROM fanline.outbox WHERE {_NAMED}))
"""
_DROP_UNSENT = f"""
    DELETE FROM fanline.unsent USING fanline.event_log log
    WHERE subscriber = ANY(ARRAY(SELECT name FROM fanline.subscribers))
      AND is_normal IN (true, false)
      AND (unsent.published_at, unsent.id) = (log.published_at, abs(log.id)) AND {_NAMED}
    RETURNING event_id, subscriber
"""
# The audit counts by the log, so an emptied row stays there. It has another id, so that nothing
# which refers to the row finds it: a large payload's message, or what waits for another service.
_EMPTY_OUTBOX = f"""
    WITH unsent AS (DELETE FROM fanline.outbox WHERE {_NAMED} RETURNING *)
    INSERT INTO fanline.event_log
        (id, event_id, event_type, occurred_at, vip, target, payload, bytes)
    SELECT -id, event_id, event_type, occurred_at, vip, '{NOBODY}', 'null', 4 FROM unsent
"""
_EMPTY_LOG = f"""
    UPDATE fanline.event_log
    SET id = -id, target = '{NOBODY}', payload = 'null', bytes = 4, headers = NULL, key = NULL,
        seq = NULL
    WHERE {_NAMED} AND target IS DISTINCT FROM '{NOBODY}'
"""
_LOCK_KEYS = "SELECT key FROM fanline.keys WHERE key = ANY(%(keys)s) FOR UPDATE SKIP LOCKED"
_STORED_KEYS = f"SELECT %(key)s || '{FROM}' || label FROM fanline.sources"
_KEYS_IN_USE = "SELECT count(*) FROM fanline.keys WHERE key = ANY(%(keys)s)"
_DROP_PLACES = """
    DELETE FROM fanline.places
    WHERE consumer = ANY(ARRAY(SELECT name FROM fanline.consumers)) AND key = ANY(%(keys)s)
"""
_OPEN_KEYS = """
    SELECT FROM (SELECT name FROM fanline.consumers ORDER BY name) known,
    fanline.open_keys(name, to_json(%(keys)s::text[])::text)
"""
# Which event a value of `per` came from is not known. But an idle gate is made anew when needed.
_IS_IDLE = "(greatest(last_slot + spacing, paused_until) > now()) IS NOT TRUE"
_DROP_EMPTY_GATES = """
    DELETE FROM fanline.gates WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.gates WHERE events = 0 AND value <> '' AND ({which})
        AND NOT EXISTS (SELECT FROM fanline.held WHERE gate = gates.id AND taken_by IS NOT NULL)
        FOR UPDATE SKIP LOCKED))
"""
_DROP_IDLE_GATES = _DROP_EMPTY_GATES.format(which=f"value = ANY(%(values)s) OR {_IS_IDLE}")
# One whose rate or pause still counts goes if any of the events has its value.
_DROP_THEIR_GATES = _DROP_EMPTY_GATES.format(
    which=f"""CASE WHEN NOT ({_IS_IDLE}) THEN EXISTS (
        SELECT FROM fanline.event_log WHERE {_NAMED}
        AND strpos(concat(payload, headers, to_json(key)), to_json(value)::text) > 0) END"""
)
_OF_CONSUMERS = "= ANY(%(names)s::text[])"
_FORGET_ERRORS = (
    f"""UPDATE fanline.breakers SET state = jsonb_set(
            jsonb_set(state::jsonb, '{{error}}', '"{_ERASED_IN_BREAKER}"', false),
            '{{opening,error}}', '"{_ERASED_IN_BREAKER}"', false)::json
        WHERE consumer {_OF_CONSUMERS}""",
    f"""UPDATE fanline.consumers SET breaker_error = '{ERASED}'
        WHERE name {_OF_CONSUMERS} AND breaker_error IS NOT NULL""",
    f"UPDATE fanline.alerts SET error = '{ERASED}' WHERE subject {_OF_CONSUMERS} AND error <> ''",
)


async def names(db: Connection, ids: Sequence[str]) -> list[tuple[str, str, str | None]]:
    """Each id with its types and keys."""
    return await fetch(db, _NAMES, {"ids": ids}, prepare=False)


async def mark(db: Connection, ids: Sequence[str], actor: str) -> None:
    """From here on they do not run. It waits for a transactional handler that has one."""
    async with read_committed(db):
        await db.execute(_MARK, {"ids": ids, "actor": actor}, prepare=False)


async def unfinished(db: Connection) -> set[str]:
    """The events whose erasure was interrupted, gave up waiting, or is under way."""
    return {event_id for (event_id,) in await _run(db, {}, _UNFINISHED)}


async def finish(db: Connection, ids: Sequence[str]) -> None:
    await _together(db, {"ids": ids}, _FINISH)


async def received(db: Connection, ids: Sequence[str]) -> set[tuple[str, str]]:
    """Erased ids, each with a service that has it."""
    return set(await _run(db, {"ids": ids}, _RECEIVED))


async def remove_from_consumers(db: Connection, ids: Sequence[str]) -> set[str]:
    """Returns the consumers in which any of them has failed."""
    values = {"ids": ids}
    failed_in = {name for (name,) in await _together(db, values, _DROP_FAILURES, _FAILED_IN)}
    await forget_errors(db, failed_in)
    await _together(db, values, *_DROP_OTHERS)
    await _together(db, values, _DROP_HELD)
    await dead_letters.erase(db, list(ids))
    await _together(db, values, _DROP_THEIR_GATES)
    return failed_in


async def remove_from_log(
    db: Connection,
    ids: Sequence[str],
    keys: Sequence[str],
    sent: set[tuple[str, str]],
    owed: set[tuple[str, str]],
) -> None:
    """And from the outbox. Call it last, so that a search still finds what is not yet removed.

    `sent` and `owed` are ids, each with a service. The log cannot tell afterwards who has received
    them, so that is noted.
    """
    values = {"ids": ids, "keys": keys}
    async with read_committed(db):
        withheld = await _run(db, values, _DROP_TIMERS, _EMPTY_OUTBOX, _EMPTY_LOG, _DROP_UNSENT)
        if abroad := sent | (owed - set(withheld)):
            sent_ids, services = map(list, zip(*abroad, strict=True))
            await _run(db, {"ids": sent_ids, "names": services}, _NOTE_RECEIVED)
        await _drop_keys(db, keys)
    await _together(db, values, _OPEN_KEYS)


async def stored_keys(db: Connection, key: str) -> list[str]:
    """As this installation and each of its sources would have it. A key may outlast its events."""
    return [key, *(each for (each,) in await _run(db, {"key": key}, _STORED_KEYS))]


async def remove_keys(db: Connection, keys: Sequence[str]) -> int:
    """Returns how many stay, since other events have them."""
    async with read_committed(db):
        await _drop_keys(db, keys)
        [(in_use,)] = await _run(db, {"keys": keys}, _KEYS_IN_USE)
    return int(in_use)


async def _drop_keys(db: Connection, keys: Sequence[str]) -> None:
    free = [key for (key,) in await _run(db, {"keys": keys}, _DROP_PLACES, _LOCK_KEYS)]
    await _run(db, {"keys": free}, outbox.DELETE_UNUSED_KEYS)


async def remove_idle_gates(db: Connection, values: Sequence[str]) -> None:
    """Those of these values go even while their rate or a pause still counts."""
    await _together(db, {"values": values}, _DROP_IDLE_GATES)


async def forget_errors(db: Connection, consumers: Collection[str]) -> None:
    """A breaker and an alert do not say which event their error is from."""
    for statement in _FORGET_ERRORS:
        await _together(db, {"names": list(consumers)}, statement)


async def delete_rows(db: Connection, table: str, column: str, values: Sequence[object]) -> None:
    await _together(db, {"v": values}, f"DELETE FROM fanline.{table} WHERE {column} = ANY(%(v)s)")


async def rewrite(db: Connection, table: str, column: str, place: str, text: str) -> None:
    """Of a row that the caller has locked."""
    statement = f"UPDATE fanline.{table} SET {column} = %s WHERE ctid = %s::tid"
    await db.execute(statement, [text, place], prepare=False)


async def _together(db: Connection, values: dict[str, Any], *statements: str) -> list[Any]:
    async with read_committed(db):
        return await _run(db, values, *statements)


async def _run(db: Connection, values: dict[str, Any], *statements: str) -> list[Any]:
    """Returns the last one's rows."""
    return [await fetch(db, each, values, prepare=False) for each in statements][-1]
