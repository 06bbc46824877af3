"""The only writer of `fanline.outbox`, with the functions in `outbox.sql`.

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
DELETE_FOR_TARGET = "DELETE FROM fanline.outbox WHERE target = %(name)s AND event_type = %(type)s"

_STORED_COLUMNS = "event_id, event_type, payload, occurred_at, target, vip, headers"


def requeue(select: str, *, available_at: str = "clock_timestamp()") -> str:
    """The statement that queues the rows of `select` again, in their order.

    `select` names its columns as `_STORED_COLUMNS` does. `available_at` may use any of its columns.
    """
    return f"""
        INSERT INTO fanline.outbox ({_STORED_COLUMNS}, available_at)
        SELECT {_STORED_COLUMNS}, {available_at} FROM ({select}) AS stored
    """
