-- Loads an app's history, a batch at a time. No event is emitted, so no push goes out: these
-- functions build the timelines and the counts themselves. Each returns only the rows that it did
-- not import, by their place in the arrays, with 'duplicate' or the reason.

-- `require_user` for a batch: holds off every erasure, and returns those who are erased.
CREATE OR REPLACE FUNCTION fanline.erased_among(user_ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql
AS $$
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

CREATE OR REPLACE FUNCTION fanline.pair_fault(user_id bigint, other_id bigint, erased bigint[], verb text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(
        fanline.user_fault(user_id, erased), fanline.user_fault(other_id, erased),
        CASE WHEN user_id = other_id THEN 'a user cannot ' || verb || ' themselves' END)
$$;

-- Each row with its fault, if any. Of those that repeat a pair, all but the first are duplicates.
CREATE OR REPLACE FUNCTION fanline.checked_pairs(
    user_ids bigint[], other_ids bigint[], erased bigint[], verb text
) RETURNS TABLE (place bigint, user_id bigint, other_id bigint, fault text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT place, one, other, coalesce(
        fanline.pair_fault(one, other, erased, verb),
        CASE WHEN row_number() OVER (PARTITION BY one, other ORDER BY place) > 1
            THEN 'duplicate' END)
    FROM unnest(user_ids, other_ids) WITH ORDINALITY given (one, other, place)
$$;

CREATE OR REPLACE FUNCTION fanline.count_follows(followee_ids bigint[], created_ats timestamptz[])
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET jit = off AS $$
BEGIN
    PERFORM fanline.count_followers(followee_ids, 1);
    IF EXISTS (SELECT FROM fanline.posts) THEN
        -- Posts that were imported before their author's fame must not be copied to everybody.
        UPDATE fanline.posts SET pulled = true WHERE NOT pulled AND author_id = ANY (ARRAY(
            SELECT id FROM (SELECT DISTINCT unnest(followee_ids)) followee (id)
            WHERE EXISTS (SELECT FROM fanline.celebrities WHERE user_id = id OFFSET 0)));
    END IF;
    PERFORM fanline.count_activity(
        followee_ids, created_ats,
        array_fill('follows_gained'::text, ARRAY[cardinality(followee_ids)]));
END
$$;

-- Counts one part. Call it again while it returns true.
CREATE OR REPLACE FUNCTION fanline.count_uncounted_follows() RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    next_part integer := (SELECT min(part) FROM fanline.uncounted_follows);
    erased bigint[];
    due record;
BEGIN
    IF next_part IS NULL THEN
        RETURN false;
    END IF;
    erased := fanline.erased_among(ARRAY(
        SELECT unnest(followee_ids) FROM fanline.uncounted_follows WHERE part = next_part));
    WITH taken AS (DELETE FROM fanline.uncounted_follows WHERE part = next_part RETURNING *)
    SELECT array_agg(followee) AS followees, array_agg(at) AS times INTO due
    FROM taken, unnest(followee_ids, created_ats) follow (followee, at)
    WHERE followee <> ALL (erased);
    IF due.followees IS NOT NULL THEN
        PERFORM fanline.count_follows(due.followees, due.times);
    END IF;
    RETURN true;
END
$$;

-- With `count_later`, the caller sees to `count_uncounted_follows`. Once there are posts, timelines
-- depend on the counts, and it has no effect.
-- In all of these, `IN (SELECT ...)` under an OR is a hash lookup. As a join between two steps of
-- unknown size it could become a nested loop.
CREATE OR REPLACE FUNCTION fanline.import_follows(
    follower_ids bigint[], followee_ids bigint[], created_ats timestamptz[],
    count_later boolean DEFAULT false
) RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(follower_ids || followee_ids);
    new record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT *, CASE WHEN fault IS NULL THEN
            row_number() OVER (PARTITION BY followee, follower, fault IS NULL ORDER BY place) = 1
        END AS is_first
        FROM (SELECT *, coalesce(fanline.pair_fault(follower, followee, erased, 'follow'), CASE
                  WHEN at NOT BETWEEN '1970-01-01Z' AND '9999-01-01Z'
                      THEN 'the time must be in the years 1970 to 9998'
                  WHEN EXISTS (SELECT FROM fanline.blocks
                               WHERE blocker_id = follower AND blocked_id = followee)
                    OR EXISTS (SELECT FROM fanline.blocks
                               WHERE blocker_id = followee AND blocked_id = follower)
                      THEN 'one of the two users blocks the other'
              END) AS fault
              FROM unnest(follower_ids, followee_ids, created_ats)
                   WITH ORDINALITY given (follower, followee, at, place) OFFSET 0) checked
    ), added AS (
        INSERT INTO fanline.follows (follower_id, followee_id, created_at)
        SELECT follower, followee, at FROM given WHERE is_first
        ON CONFLICT DO NOTHING RETURNING *
    )
    SELECT * INTO new
    FROM (SELECT array_agg(follower_id) AS followers, array_agg(followee_id) AS followees,
                 array_agg(created_at) AS times, count(*)::integer AS size FROM added) imported,
         (SELECT array_agg(place) AS places, array_agg(coalesce(fault, 'duplicate')) AS verdicts
          FROM given WHERE is_first IS NOT TRUE
             OR (follower, followee) NOT IN (SELECT follower_id, followee_id FROM added)) left_out;

    IF new.size > 0 THEN
        IF count_later AND NOT EXISTS (SELECT FROM fanline.posts) THEN
            INSERT INTO fanline.uncounted_follows
            SELECT followee % 16, array_agg(followee), array_agg(at)
            FROM unnest(new.followees, new.times) follow (followee, at) GROUP BY 1;
        ELSE
            PERFORM fanline.count_follows(new.followees, new.times);
        END IF;
        PERFORM fanline.backfill_imported(new.followers, new.followees);
    END IF;
    RETURN QUERY SELECT * FROM unnest(new.places, new.verdicts) ORDER BY 1;
END
$$;

-- Like `block`, it ends the follows between the two.
CREATE OR REPLACE FUNCTION fanline.import_blocks(blocker_ids bigint[], blocked_ids bigint[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(blocker_ids || blocked_ids);
    ended record;
BEGIN
    RETURN QUERY
    WITH given AS (SELECT * FROM fanline.checked_pairs(blocker_ids, blocked_ids, erased, 'block')),
    added AS (
        INSERT INTO fanline.blocks SELECT user_id, other_id FROM given WHERE fault IS NULL
        ON CONFLICT DO NOTHING RETURNING *
    )
    SELECT place, coalesce(fault, 'duplicate') FROM given
    WHERE fault IS NOT NULL OR (user_id, other_id) NOT IN (SELECT * FROM added) ORDER BY place;

    ended := fanline.remove_follows(blocker_ids || blocked_ids, blocked_ids || blocker_ids);
    IF ended.followee_ids IS NOT NULL THEN
        PERFORM fanline.count_activity(
            ended.followee_ids, NULL,
            array_fill('follows_lost'::text, ARRAY[cardinality(ended.followee_ids)]));
        PERFORM fanline.apply_follows(ended.follower_ids, ended.followee_ids);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION fanline.import_mutes(muter_ids bigint[], muted_ids bigint[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(muter_ids || muted_ids);
BEGIN
    RETURN QUERY
    WITH given AS (SELECT * FROM fanline.checked_pairs(muter_ids, muted_ids, erased, 'mute')),
    added AS (
        INSERT INTO fanline.mutes SELECT user_id, other_id FROM given WHERE fault IS NULL
        ON CONFLICT DO NOTHING RETURNING *
    )
    SELECT place, coalesce(fault, 'duplicate') FROM given
    WHERE fault IS NOT NULL OR (user_id, other_id) NOT IN (SELECT * FROM added) ORDER BY place;
END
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

CREATE OR REPLACE FUNCTION fanline.import_posts(
    ids bigint[], author_ids bigint[], bodies text[], created_ats timestamptz[]
) RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(author_ids);
    taken CONSTANT text := 'a different post has this id';
    new record;
BEGIN
    WITH checked AS (
        SELECT *, coalesce(
            CASE WHEN post IS NULL THEN 'the post id is missing' END,
            fanline.user_fault(author, erased), fanline.post_fault(post, words, at)) AS fault
        FROM unnest(ids, author_ids, bodies, created_ats)
             WITH ORDINALITY given (post, author, words, at, place)
    ), given AS MATERIALIZED (
        SELECT post, author, words, at, place, coalesce(
            fault,
            (SELECT CASE WHEN author_id = author AND (body = words OR deleted_at IS NOT NULL)
                        THEN 'duplicate' ELSE taken END
             FROM fanline.posts WHERE id = post),
            CASE
                WHEN row_number() OVER same_id = 1 THEN NULL
                WHEN author = first_value(author) OVER same_id
                 AND words = first_value(words) OVER same_id THEN 'duplicate'
                ELSE taken
            END) AS fault
        FROM checked WINDOW same_id AS (PARTITION BY post, fault IS NULL ORDER BY place)
    ), added AS (
        INSERT INTO fanline.posts (id, author_id, created_at, pulled, body)
        SELECT post, author, coalesce(at, now()),
               EXISTS (SELECT FROM fanline.celebrities WHERE user_id = author OFFSET 0), words
        FROM given WHERE fault IS NULL ON CONFLICT DO NOTHING RETURNING id, author_id, created_at
    )
    SELECT * INTO new
    FROM (SELECT array_agg(id) AS posts, array_agg(author_id) AS authors,
                 array_agg(created_at) AS times, count(*)::integer AS size FROM added) imported,
         (SELECT array_agg(place) AS places, array_agg(coalesce(fault, 'duplicate')) AS verdicts
          FROM given WHERE fault IS NOT NULL OR post NOT IN (SELECT id FROM added)) left_out;

    IF new.size > 0 THEN
        PERFORM fanline.count_activity(
            new.authors, new.times, array_fill('posts'::text, ARRAY[new.size]));
        PERFORM fanline.fan_out_imported(new.posts);
    END IF;
    RETURN QUERY SELECT * FROM unnest(new.places, new.verdicts) ORDER BY 1;
END
$$;
