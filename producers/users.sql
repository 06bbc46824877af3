-- All that writes `users`. A user needs no row there to post or follow: there is no sign-up.
--
-- These hold for all of the post service's functions:
-- * A refusal has the SQLSTATE `RF` plus the HTTP status that fits, such as RF409.
-- * Planner settings pin the everyday functions to index probes. A plan that was cached while a
--   table was empty would otherwise go on scanning it as it grows.
-- * An `import_` function emits no event, and builds the timelines and counts itself. It returns
--   the rows that it left out, by their place in the arrays, with 'duplicate' or the reason. Its
--   `IN (SELECT ...)` under an OR is a hash lookup, where a join could become a nested loop.

CREATE OR REPLACE FUNCTION fanline.refuse(status integer, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = 'RF' || status, MESSAGE = reason;
END
$$;

-- Writers share a user's lock and an erasure takes it alone. Users share 256 locks, so that a
-- transaction of any size fits PostgreSQL's lock table.
CREATE OR REPLACE FUNCTION fanline.user_lock(user_id bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('fanline.user', 0) # (user_id & 255)
$$;

-- Refuses an erased user, and holds off an erasure until the caller's transaction ends.
CREATE OR REPLACE FUNCTION fanline.require_user(user_id bigint) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF (user_id >= 0) IS NOT TRUE THEN
        PERFORM fanline.refuse(422, 'A user id is a whole number from 0.');
    END IF;
    PERFORM pg_advisory_xact_lock_shared(fanline.user_lock(user_id));
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        -- The snapshot may be older than an erasure. If so, these fail to serialise.
        INSERT INTO fanline.users (id) VALUES (user_id) ON CONFLICT DO NOTHING;
        PERFORM FROM fanline.users WHERE id = user_id FOR SHARE;
    END IF;
    IF EXISTS (SELECT FROM fanline.users WHERE id = user_id AND erased_at IS NOT NULL) THEN
        PERFORM fanline.refuse(
            410, format('User %s was erased, and the id cannot be used again.', user_id));
    END IF;
END
$$;

-- `require_user` for a batch: holds off every erasure, and returns those who are erased.
CREATE OR REPLACE FUNCTION fanline.erased_among(user_ids bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.user_lock(id)) FROM generate_series(0, 255) id;
    IF NOT EXISTS (SELECT FROM fanline.users WHERE erased_at IS NOT NULL) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT id FROM fanline.users WHERE erased_at IS NOT NULL AND id = ANY (user_ids));
END
$$;

CREATE OR REPLACE FUNCTION fanline.user_fault(user_id bigint, erased bigint[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN (user_id >= 0) IS NOT TRUE THEN 'a user id must be a whole number from 0'
        WHEN user_id = ANY (erased) THEN 'user ' || user_id::text || ' was erased'
    END
$$;

-- A null leaves that setting as it is.
CREATE OR REPLACE FUNCTION fanline.set_user(
    user_id bigint, verified boolean DEFAULT NULL, push boolean DEFAULT NULL
) RETURNS fanline.users LANGUAGE sql AS $$
    SELECT fanline.require_user(user_id);
    INSERT INTO fanline.users AS known (id, verified, push)
    VALUES (user_id, coalesce(verified, false), coalesce(push, true))
    ON CONFLICT (id) DO UPDATE
    SET verified = coalesce(set_user.verified, known.verified),
        push = coalesce(set_user.push, known.push)
    RETURNING *
$$;

-- A null leaves that setting as it is. A row that changes nothing is a duplicate.
CREATE OR REPLACE FUNCTION fanline.import_users(ids bigint[], verified boolean[], push boolean[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
#variable_conflict use_column
DECLARE
    erased bigint[] := fanline.erased_among(ids);
BEGIN
    RETURN QUERY
    WITH given AS (
        SELECT *, coalesce(fanline.user_fault(id, erased), CASE
            WHEN row_number() OVER same_user = 1 THEN NULL
            WHEN (verified, push) IS NOT DISTINCT FROM
                 (first_value(verified) OVER same_user, first_value(push) OVER same_user)
                THEN 'duplicate'
            ELSE 'an earlier row gives this user other values'
        END) AS fault
        FROM unnest(ids, import_users.verified, import_users.push)
             WITH ORDINALITY given (id, verified, push, place)
        WINDOW same_user AS (PARTITION BY id ORDER BY place)
    ), changed AS (
        INSERT INTO fanline.users AS known (id, verified, push)
        SELECT given.id, coalesce(given.verified, stored.verified, false),
               coalesce(given.push, stored.push, true)
        FROM given LEFT JOIN LATERAL (
            SELECT * FROM fanline.users WHERE users.id = given.id FOR UPDATE) stored ON true
        WHERE fault IS NULL
        ON CONFLICT (id) DO UPDATE SET verified = excluded.verified, push = excluded.push
        WHERE (known.verified, known.push) <> (excluded.verified, excluded.push)
        RETURNING id
    )
    SELECT place, coalesce(fault, 'duplicate') FROM given
    WHERE fault IS NOT NULL OR id NOT IN (SELECT id FROM changed) ORDER BY place;
END
$$;

-- Leaves only the tombstone in `users`. The consumers purge their own tables on `user.erased`.
-- Writers queue up behind its wait for the lock, so that wait has a limit.
CREATE OR REPLACE FUNCTION fanline.erase_user(user_id bigint) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '10s' AS $$
#variable_conflict use_variable
BEGIN
    IF (user_id >= 0) IS NOT TRUE THEN
        PERFORM fanline.refuse(422, 'A user id is a whole number from 0.');
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM fanline.refuse(
            409, 'An erasure must see the newest writes. Use a READ COMMITTED transaction.');
    END IF;
    PERFORM pg_advisory_xact_lock(fanline.user_lock(user_id));
    INSERT INTO fanline.users AS known (id, push, erased_at) VALUES (user_id, false, now())
    ON CONFLICT (id) DO UPDATE SET verified = false, push = false, erased_at = now()
    WHERE known.erased_at IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;

    -- Nothing else will say whose timelines hold the posts. A celebrity's are left to the trim pass.
    PERFORM fanline.emit_many('audience.erased', ARRAY(
        SELECT json_build_object('follower_ids', array_agg(follower_id::text))
        FROM (SELECT follower_id, row_number() OVER () / 100 AS part
              FROM fanline.follows WHERE followee_id = user_id) audience
        WHERE EXISTS (SELECT FROM fanline.posts WHERE NOT pulled AND author_id = user_id)
          AND NOT EXISTS (SELECT FROM fanline.celebrities famous WHERE famous.user_id = user_id)
        GROUP BY part));
    PERFORM fanline.delete_relations_of(user_id);
    PERFORM fanline.delete_posts_of(user_id), fanline.delete_devices_of(user_id);
    PERFORM fanline.emit_many('user.erased', ARRAY[json_build_object('user_id', user_id::text)]);
    RETURN true;
END
$$;
