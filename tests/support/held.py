async def hold(db, consumer, count, event_type="order.paid", age="0"):
    """Writes rows as a worker does whose handler has no room."""
    await db.execute(
        "INSERT INTO fanline.held (consumer, event_type, event_id, vip, headers, body, held_at) "
        "SELECT %s, %s, gen_random_uuid(), false, '{}', '', now() - %s::interval "
        "FROM generate_series(1, %s)",
        [consumer, event_type, age, count],
    )
