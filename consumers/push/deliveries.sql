-- Plans, checks and settles the rows of `push_deliveries`.

-- Why a user gets no push about an author, or null. Planning asks, and sending asks again, since a
-- push can wait for hours. A subquery that gives a value is one probe, where EXISTS may hash a table.
CREATE OR REPLACE FUNCTION fanline.push_objection(reader bigint, author bigint)
RETURNS TABLE (objection text) LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT 'erased' FROM fanline.users WHERE id = author AND erased_at IS NOT NULL),
        (SELECT CASE WHEN erased_at IS NOT NULL THEN 'erased' WHEN NOT push THEN 'opted out' END
         FROM fanline.users WHERE id = reader),
        (SELECT 'blocked' FROM fanline.blocks WHERE blocker_id = reader AND blocked_id = author),
        (SELECT 'blocked' FROM fanline.blocks WHERE blocker_id = author AND blocked_id = reader),
        (SELECT 'muted' FROM fanline.mutes WHERE muter_id = reader AND muted_id = author))
$$;

-- Adds a delivery and an event for each device in the next chunk of each post's audience.
-- Returns the posts, by their place in the arrays, whose audience goes on, and where it does.
CREATE OR REPLACE FUNCTION fanline.plan_pushes(
    post_ids bigint[], first_followers bigint[], vips boolean[],
    earliest_event_at timestamptz, most_followers integer, most_devices integer
) RETURNS TABLE (place bigint, next_follower bigint) LANGUAGE plpgsql SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan
SET work_mem = '16MB' AS $$
#variable_conflict use_column
DECLARE
    result record;
BEGIN
    WITH chunk AS MATERIALIZED (
        -- As in `posts_of`, the range leaves one index that gives this order.
        SELECT event.place, event.post_id, event.vip, post.author_id, ARRAY(
                   SELECT follower_id FROM fanline.follows
                   WHERE followee_id BETWEEN post.author_id AND post.author_id
                     AND follower_id >= event.first_follower
                   ORDER BY followee_id, follower_id LIMIT most_followers + 1) AS followers
        FROM unnest(post_ids, first_followers, vips)
             WITH ORDINALITY AS event (post_id, first_follower, vip, place),
             LATERAL (SELECT author_id FROM fanline.posts
                      WHERE id = event.post_id AND deleted_at IS NULL OFFSET 0) post
        WHERE EXISTS (SELECT FROM fanline.devices WHERE disabled_at IS NULL)
    ), pair AS MATERIALIZED (
        SELECT chunk.place, chunk.post_id, chunk.author_id, device.*
        FROM chunk, LATERAL (
            SELECT user_id, id AS device_id FROM fanline.devices
            WHERE user_id = ANY (followers[:most_followers]) AND disabled_at IS NULL
            ORDER BY user_id LIMIT most_devices) device
    ), planned AS (
        INSERT INTO fanline.push_deliveries (post_id, device_id, user_id, author_id)
        SELECT post_id, device_id, user_id, author_id
        FROM pair, fanline.push_objection(user_id, author_id)
        WHERE user_id <> author_id AND objection IS NULL
        ORDER BY post_id, device_id
        ON CONFLICT DO NOTHING
        RETURNING post_id, device_id
    ), emitted AS (
        SELECT fanline.emit_many(
            'push.send',
            array_agg(json_build_object('post_id', post_id::text, 'device_id', device_id::text)),
            array_agg('push:' || post_id || ':' || device_id), 'push', vip,
            available_at => fanline.turn_in_outbox(earliest_event_at))
        FROM (SELECT *, post_id IN (SELECT post_id FROM chunk WHERE vip) AS vip FROM planned) push
        GROUP BY vip
    ), filled AS (
        SELECT place, max(user_id) FROM pair GROUP BY place HAVING count(*) = most_devices
    ), unfinished (place, follower) AS (
        TABLE filled
        UNION ALL
        SELECT place, followers[most_followers + 1] FROM chunk
        WHERE cardinality(followers) > most_followers AND place NOT IN (SELECT place FROM filled)
    )
    -- Reading `emitted` is what makes it run.
    SELECT array_agg(place) AS places, array_agg(follower) AS followers, ARRAY(TABLE emitted)
    INTO result FROM unfinished;
    RETURN QUERY SELECT * FROM unnest(result.places, result.followers);
END
$$;

-- For each of the deliveries that is still pending, an objection or all that a send needs. It is
-- one JSON document, which a client decodes several times faster than rows.
CREATE OR REPLACE FUNCTION fanline.check_pushes(
    post_ids bigint[], device_ids bigint[], max_age_seconds double precision, most_characters integer
) RETURNS text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN coalesce(json_agg(checked), '[]') FROM (
        SELECT pair.post_id, pair.device_id, verdict.objection,
               CASE WHEN verdict.objection IS NULL THEN to_json(notification) END AS notification
        FROM unnest(post_ids, device_ids) AS wanted (post_id, device_id)
        CROSS JOIN LATERAL (
            SELECT * FROM fanline.push_deliveries
            WHERE (post_id, device_id) = (wanted.post_id, wanted.device_id) AND state = 'pending'
            OFFSET 0
        ) pair
        LEFT JOIN LATERAL (SELECT * FROM fanline.posts WHERE id = pair.post_id OFFSET 0) post
            ON true
        LEFT JOIN LATERAL (SELECT * FROM fanline.devices WHERE id = pair.device_id OFFSET 0) device
            ON true
        CROSS JOIN LATERAL (
            SELECT pair.post_id, pair.device_id, pair.user_id, pair.author_id,
                   -- A zone's offset can have seconds in it, which RFC 3339 has no room for.
                   to_char(post.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
                       AS created_at,
                   CASE WHEN length(post.body) <= most_characters THEN post.body
                        ELSE left(post.body, most_characters - 1) || '…' END AS text,
                   device.provider, device.address, device.options, now() AS checked_at,
                   date_part('epoch', now() - pair.planned_at) AS waited,
                   ceil(max_age_seconds - date_part(
                       'epoch', now() - least(post.created_at, pair.planned_at)
                   ))::bigint AS lifetime
        ) notification
        CROSS JOIN LATERAL (
            SELECT coalesce(objection, CASE
                WHEN post.id IS NULL OR post.deleted_at IS NOT NULL THEN 'post deleted'
                WHEN device.id IS NULL THEN 'device deleted'
                WHEN device.disabled_at IS NOT NULL THEN 'device gone'
                WHEN notification.lifetime <= 0 THEN 'too old'
                WHEN (SELECT true FROM fanline.follows
                      WHERE followee_id = pair.author_id AND follower_id = pair.user_id) IS NULL
                    THEN 'unfollowed'
            END) AS objection
            FROM fanline.push_objection(pair.user_id, pair.author_id) OFFSET 0
        ) verdict
    ) checked;
END
$$;

-- A null reason means sent. In one call, so a delivery is counted if and only if this is what
-- marks it as sent. A plan that was kept from an empty table could scan it for ever.
CREATE OR REPLACE FUNCTION fanline.settle_pushes(post_ids bigint[], device_ids bigint[], reasons text[])
RETURNS void LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    by_author json;
BEGIN
    WITH result AS (
        SELECT * FROM unnest(post_ids, device_ids, reasons) AS result (post_id, device_id, reason)
    ), purged AS (
        -- Planned beside an erasure, and so perhaps missed by its purge.
        DELETE FROM fanline.push_deliveries d USING result
        WHERE (d.post_id, d.device_id) = (result.post_id, result.device_id)
          AND result.reason = 'erased'
    ), settled AS (
        UPDATE fanline.push_deliveries d
        SET state = CASE WHEN result.reason IS NULL THEN 'sent' ELSE 'skipped' END,
            reason = result.reason, settled_at = now()
        FROM result
        WHERE (d.post_id, d.device_id) = (result.post_id, result.device_id) AND d.state <> 'sent'
          AND result.reason IS DISTINCT FROM 'erased'
        RETURNING d.author_id, d.state
    )
    SELECT json_agg(json_build_array(author_id::text, pushes)) INTO by_author
    FROM (SELECT author_id, count(*) AS pushes FROM settled WHERE state = 'sent' GROUP BY 1) sent;
    PERFORM fanline.emit_many(
        'push.sent', ARRAY[json_build_object('by_author', by_author)], target => 'analytics')
    FROM fanline.consumers WHERE name = 'analytics' AND retired_at IS NULL AND by_author IS NOT NULL;
END
$$;
