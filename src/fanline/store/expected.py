"""The statements that write `expected`: events that left their lane, and when each is due back.

Each is part of a larger statement or transaction, and takes the consumer as `%(name)s`.
"""

SET_DUE = """
    INSERT INTO fanline.expected (consumer, event_id, vip, due_at, journey)
    SELECT %(name)s, * FROM due
    ON CONFLICT (consumer, event_id) DO UPDATE
    SET vip = excluded.vip, due_at = excluded.due_at, journey = excluded.journey
"""
"""For a statement that has `due (event_id, vip, due_at, journey)`, with distinct ids."""

EXPECT_NOW = """
    INSERT INTO fanline.expected AS known (consumer, event_id, vip, due_at)
    SELECT %(name)s, id, %(vip)s, now() FROM unnest(%(events)s::text[]) AS id GROUP BY id
    ORDER BY id COLLATE "C"
    ON CONFLICT (consumer, event_id) DO UPDATE SET due_at = greatest(known.due_at, now())
"""
# A row that a worker has renewed meanwhile stays.
FORGET_UNCHANGED = """
    DELETE FROM fanline.expected WHERE ctid = ANY(ARRAY(
        SELECT place FROM unnest(%(events)s::text[], %(dues)s::timestamptz[]) AS given (id, due),
        LATERAL (SELECT ctid AS place FROM fanline.expected
                 WHERE consumer = %(name)s AND event_id = given.id
                   AND (due_at = given.due) IS TRUE FOR UPDATE SKIP LOCKED) found))
"""
DROP_CONSUMER = "DELETE FROM fanline.expected WHERE consumer = %(name)s"
DROP_EVENT = f"{DROP_CONSUMER} AND event_id = %(id)s"
