_HOLD = """
    WITH gate AS (
        INSERT INTO fanline.gates (consumer, handler, for_key, value, events, open_at)
        VALUES (%(name)s, %(type)s, false, '', %(count)s, now())
        ON CONFLICT (consumer, for_key, value, handler) DO UPDATE
        SET events = gates.events + excluded.events RETURNING id)
    INSERT INTO fanline.held (consumer, gate, rank, event_type, event_id, vip, headers, body,
                              held_at)
    SELECT %(name)s, id, n, %(type)s, gen_random_uuid(), false, '{}', '',
           now() - %(age)s::interval
    FROM gate, generate_series(1, %(count)s) n
"""


async def hold(db, consumer, count, event_type="order.paid", age="0"):
    """Writes rows as a worker does whose handler has no room."""
    values = {"name": consumer, "type": event_type, "count": count, "age": age}
    await db.execute(_HOLD, values)
