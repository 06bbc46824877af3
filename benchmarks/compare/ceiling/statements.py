"""Each consumer's batch is one statement, which takes the events' ids, posts and authors."""

# A pack is a JSON array, which PostgreSQL builds. It has to fit in one frame of 128 kB.
TAKE = """
    WITH taken AS (
        DELETE FROM fanline.outbox WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM fanline.outbox ORDER BY vip, available_at, id LIMIT 2000))
        RETURNING *
    ), logged AS (
        INSERT INTO fanline.event_log (id, event_id, event_type, payload, bytes, occurred_at, vip)
        SELECT id, event_id, event_type, payload, bytes, occurred_at, vip FROM taken
    )
    SELECT convert_to('[' || string_agg(
               '{"event_id":"' || event_id || '","event_type":"' || event_type || '","occurred_at":'
               || to_json(occurred_at) || ',"data":' || payload || '}', ',') || ']', 'UTF8')
    FROM (SELECT *, (row_number() OVER () - 1) / 500 AS pack FROM taken) packed GROUP BY pack
"""
# Nothing fails here, so nothing comes twice. If it did, the inbox's key would refuse it.
_FRESH = """
    WITH fresh AS (
        SELECT * FROM unnest(%s::text[], %s::bigint[], %s::bigint[]) given (id, post, author)
    ), added AS (
        INSERT INTO fanline.inbox (consumer, event_id) SELECT '{consumer}', id FROM fresh
    )
"""
_COUNT = """
    , counted AS (SELECT author, count(*) AS n FROM {source} GROUP BY author ORDER BY author),
    totals AS (
        INSERT INTO fanline.author_totals AS known SELECT author, {values} FROM counted
        ON CONFLICT (author_id) DO UPDATE SET {column} = known.{column} + excluded.{column}
    ), hours AS (
        INSERT INTO fanline.author_hours AS known
        SELECT author, date_trunc('hour', now()), {values} FROM counted
        ON CONFLICT (author_id, hour) DO UPDATE SET {column} = known.{column} + excluded.{column}
    )
    INSERT INTO fanline.hourly_totals AS known
    SELECT date_trunc('hour', now()), {values}
    FROM (SELECT sum(n) AS n FROM counted) all_authors WHERE n > 0
    ON CONFLICT (hour) DO UPDATE SET {column} = known.{column} + excluded.{column}
"""
# Both writers of the counts lock this first, since their rows overlap.
_ONE_COUNTER_AT_A_TIME = "WHERE pg_advisory_xact_lock(1) IS NOT NULL"

CONSUME = {
    "timeline": _FRESH.format(consumer="timeline")
    + """
        INSERT INTO fanline.timeline_entries
        SELECT reader, post FROM fresh, LATERAL (
            SELECT author
            UNION ALL SELECT follower_id FROM fanline.follows WHERE followee_id = author
            OFFSET 0) audience (reader)
        ORDER BY 1, 2
    """,
    "analytics": _FRESH.format(consumer="analytics")
    + _COUNT.format(
        source=f"fresh {_ONE_COUNTER_AT_A_TIME}", values="n, 0, 0, 0, 0", column="posts"
    ),
    "push": _FRESH.format(consumer="push")
    + """
        , planned AS (
            INSERT INTO fanline.push_deliveries (post_id, device_id, user_id, author_id)
            SELECT post, device.id, user_id, author
            FROM fresh, LATERAL (
                SELECT id, user_id FROM fanline.devices
                WHERE disabled_at IS NULL AND user_id = ANY (
                    ARRAY(SELECT follower_id FROM fanline.follows WHERE followee_id = author))
                OFFSET 0) device
            RETURNING *
        )
        SELECT post_id, device_id, author_id, (SELECT body FROM fanline.posts WHERE id = post_id),
               (SELECT options ->> 'secret' FROM fanline.devices WHERE id = device_id)
        FROM planned
    """,
    # Here `post` is the event's number.
    "light": _FRESH.format(consumer="light")
    + """
        INSERT INTO counters AS known
        SELECT post %% 100, count(*), sum(post) FROM fresh GROUP BY 1 ORDER BY 1
        ON CONFLICT (key) DO UPDATE
        SET events = known.events + excluded.events, total = known.total + excluded.total
    """,
}
RECORD_SENT = """
    WITH sent AS (
        UPDATE fanline.push_deliveries SET state = 'sent', settled_at = now()
        FROM unnest(%s::bigint[], %s::bigint[]) pushed (post, device)
        WHERE (post_id, device_id) = (post, device) RETURNING author_id AS author
    )
""" + _COUNT.format(
    source=f"sent {_ONE_COUNTER_AT_A_TIME}", values="0, 0, 0, 0, n", column="pushes"
)
