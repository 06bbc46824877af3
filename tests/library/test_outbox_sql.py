"""The ways into the outbox beside `emit`."""

from fanline.store import outbox

ROWS = "SELECT event_id, payload::text, target, vip FROM fanline.outbox ORDER BY id"


async def test_sql_emits_one_event_a_set_or_none(db):
    await db.execute("SELECT fanline.emit_many('a', ARRAY[json '1'], ARRAY['one'], vip => true)")
    for last in (3, 0):
        cursor = await db.execute(
            "SELECT fanline.emit_many('a', array_agg(to_json(n)), target => 'orders')"
            " FROM generate_series(2, %s) n",
            [last],
        )
        assert await cursor.fetchone() == (2 if last else 0,)

    one, two, three = await (await db.execute(ROWS)).fetchall()
    assert one == ("one", "1", None, True)
    assert [two[1:], three[1:]] == [("2", "orders", False), ("3", "orders", False)]
    assert two[0] != three[0]


async def test_stored_events_are_queued_again_in_the_order_given(db):
    await db.execute("SELECT fanline.emit_many('a', '{1,2}', '{one,two}')")
    stored = """
        SELECT event_id, event_type, payload, occurred_at, 'orders' AS target, vip, headers,
               key, seq
        FROM fanline.outbox ORDER BY id DESC
    """
    await db.execute(outbox.requeue(stored))

    rows = await (await db.execute(ROWS)).fetchall()
    assert rows[2:] == [("two", "2", "orders", False), ("one", "1", "orders", False)]
