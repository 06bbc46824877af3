"""The only writer of `outbox`, and of its `keys` and `timers`, with the functions in `outbox.sql`.

An event gets in by `INSERT` from Python, by `fanline.emit_many` from SQL, or by `requeue` if it
was stored before. The statements are text, so that a caller can make one part of its own.
"""

# It runs on the user's driver and role, and so calls no function and returns nothing.
INSERT = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, available_at, headers)
    SELECT event.id, %(type)s, event.payload::json, %(target)s, %(vip)s,
           clock_timestamp() + %(delay)s * interval '1 millisecond', %(headers)s::text::jsonb
    FROM unnest(%(ids)b::text[], %(payloads)b::text[]) AS event (id, payload)
"""
# PostgreSQL keeps one plan for a statement without arrays, and plans the others anew each time.
INSERT_ONE = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, available_at, headers)
    VALUES (%(id)s, %(type)s, %(payload)s::text::json, %(target)s, %(vip)s,
            clock_timestamp() + %(delay)s * interval '1 millisecond', %(headers)s::text::jsonb)
"""
# `keys` come sorted, so that two calls cannot deadlock.
INSERT_WITH_KEYS = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, available_at, headers,
                                key, timer, max_delay)
    SELECT event.id, %(type)s, event.payload::json, %(target)s, %(vip)s,
           clock_timestamp() + %(delay)s * interval '1 millisecond', %(headers)s::text::jsonb,
           event.key, %(timer)s, %(max_delay)s::bigint * interval '1 millisecond'
    FROM unnest(%(ids)b::text[], %(payloads)b::text[], %(keys)b::text[]) AS event (id, payload, key)
"""
INSERT_ONE_WITH_KEY = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, available_at, headers,
                                key, timer, max_delay)
    VALUES (%(id)s, %(type)s, %(payload)s::text::json, %(target)s, %(vip)s,
            clock_timestamp() + %(delay)s * interval '1 millisecond', %(headers)s::text::jsonb,
            %(key)s, %(timer)s, %(max_delay)s::bigint * interval '1 millisecond')
"""
INSERT_RECEIVED = """
    INSERT INTO fanline.outbox
        (event_id, event_type, occurred_at, payload, key, vip, headers, target)
    SELECT id, type, coalesce(at, clock_timestamp()), data::json, key, vip, headers, consumer
    FROM json_to_recordset(convert_from(%(events)b, 'UTF8')::json) AS event (
        id text, type text, at timestamptz, data text, key text, vip boolean, headers jsonb,
        consumer text)
    WHERE (NOT EXISTS (TABLE fanline.erased)
           OR NOT EXISTS (SELECT FROM fanline.erased WHERE event_id = event.id OFFSET 0))
"""
"""Takes a JSON array of events from another service or an exchange, which may repeat any."""
CANCEL = "SELECT fanline.cancel(%(timer)s)"
# The timers first, as whoever replaces or cancels one locks them.
DELETE_FOR_TARGET = """
    WITH cancelled AS (
        DELETE FROM fanline.timers WHERE name IN (
            SELECT timer FROM fanline.outbox WHERE target = %(name)s AND event_type = %(type)s)
        RETURNING name)
    DELETE FROM fanline.outbox
    WHERE (SELECT count(*) >= 0 FROM cancelled) AND target = %(name)s AND event_type = %(type)s
"""
AGE = """
    WITH timers AS (UPDATE fanline.timers SET first_at = first_at - %(by)s)
    UPDATE fanline.outbox SET available_at = available_at - %(by)s
"""
"""For a test's clock."""
LOCK_OLD_KEYS = """
    SELECT key FROM fanline.keys WHERE key > %(after)s AND used_at < %(cutoff)s
    ORDER BY key LIMIT %(rows)s FOR UPDATE SKIP LOCKED
"""
DELETE_UNUSED_KEYS = """
    DELETE FROM fanline.keys WHERE key = ANY(%(keys)s)
    AND NOT EXISTS (
        SELECT FROM fanline.outbox WHERE key = keys.key
        UNION ALL SELECT FROM fanline.event_log WHERE key = keys.key
        UNION ALL SELECT FROM fanline.dead_letters WHERE key = keys.key AND state = 'open' OFFSET 0)
"""

_STORED_COLUMNS = "event_id, event_type, payload, occurred_at, target, vip, headers, key, seq"


def requeue(select: str, *, available_at: str = "clock_timestamp()") -> str:
    """The statement that queues the rows of `select` again, in their order.

    `select` names its columns as `_STORED_COLUMNS` does. `available_at` may use any of its columns.
    """
    return f"""
        INSERT INTO fanline.outbox ({_STORED_COLUMNS}, available_at)
        SELECT {_STORED_COLUMNS}, {available_at} FROM ({select}) AS stored
    """
