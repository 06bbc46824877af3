-- All that writes `follows`, `follower_counts`, `uncounted_follows`, `blocks` and `mutes`.
-- The functions for one pair of users return whether they changed anything.

CREATE OR REPLACE VIEW fanline.celebrities AS
    SELECT user_id FROM fanline.follower_counts
    WHERE followers >= (SELECT celebrity_followers FROM fanline.feed_settings);

CREATE OR REPLACE FUNCTION fanline.require_pair(user_id bigint, other_id bigint, verb text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF user_id = other_id THEN
        PERFORM fanline.refuse(422, format('A user cannot %s themselves.', verb));
    END IF;
    PERFORM fanline.require_user(user_id), fanline.require_user(other_id);
END
$$;

-- Adds `step` to a user's count once for each time that the user is listed.
CREATE OR REPLACE FUNCTION fanline.count_followers(followee_ids bigint[], step integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanline.follower_counts AS counted (user_id, followers)
    SELECT id, count(*) * step FROM unnest(followee_ids) id GROUP BY id ORDER BY id
    ON CONFLICT (user_id) DO UPDATE SET followers = counted.followers + excluded.followers;
END
$$;

-- Gives back those of the follows that existed.
CREATE OR REPLACE FUNCTION fanline.remove_follows(INOUT follower_ids bigint[], INOUT followee_ids bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    WITH removed AS (
        DELETE FROM fanline.follows USING unnest(follower_ids, followee_ids) pair (follower, followee)
        WHERE follower_id = pair.follower AND followee_id = pair.followee
        RETURNING follower_id, followee_id
    )
    SELECT array_agg(follower_id), array_agg(followee_id) INTO follower_ids, followee_ids
    FROM removed;
    PERFORM fanline.count_followers(followee_ids, -1);
END
$$;

-- `remove_follows`, with an event for each.
CREATE OR REPLACE FUNCTION fanline.end_follows(follower_ids bigint[], followee_ids bigint[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN 0 < fanline.emit_many('follow.deleted', ARRAY(
        SELECT json_build_object('follower_id', follower::text, 'followee_id', followee::text)
        FROM fanline.remove_follows(follower_ids, followee_ids) removed,
             unnest(removed.follower_ids, removed.followee_ids) pair (follower, followee)));
END
$$;

CREATE OR REPLACE FUNCTION fanline.follow(follower_id bigint, followee_id bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM fanline.require_pair(follower_id, followee_id, 'follow');
    IF EXISTS (SELECT FROM fanline.blocks WHERE (blocker_id, blocked_id)
               IN ((follower_id, followee_id), (followee_id, follower_id))) THEN
        PERFORM fanline.refuse(409, format(
            'There is a block between users %s and %s. Lift it first.', follower_id, followee_id));
    END IF;
    INSERT INTO fanline.follows (follower_id, followee_id) VALUES (follower_id, followee_id)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM fanline.count_followers(ARRAY[followee_id], 1);
    PERFORM fanline.emit_many('follow.created', ARRAY[
        json_build_object('follower_id', follower_id::text, 'followee_id', followee_id::text)]);
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION fanline.unfollow(follower_id bigint, followee_id bigint) RETURNS boolean
LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(fanline.user_lock(follower_id)),
           pg_advisory_xact_lock_shared(fanline.user_lock(followee_id));
    SELECT fanline.end_follows(ARRAY[follower_id], ARRAY[followee_id])
$$;

-- It ends the follows both ways. One that slips in at the same moment is hidden by the reads.
CREATE OR REPLACE FUNCTION fanline.block(blocker_id bigint, blocked_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanline.require_pair(blocker_id, blocked_id, 'block');
    PERFORM fanline.end_follows(ARRAY[blocker_id, blocked_id], ARRAY[blocked_id, blocker_id]);
    INSERT INTO fanline.blocks VALUES (blocker_id, blocked_id) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION fanline.unblock(blocker_id bigint, blocked_id bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM fanline.blocks known
    WHERE known.blocker_id = unblock.blocker_id AND known.blocked_id = unblock.blocked_id;
    RETURN FOUND;
END
$$;

-- Only reads look at mutes, so an unmute has nothing to put back.
CREATE OR REPLACE FUNCTION fanline.mute(muter_id bigint, muted_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanline.require_pair(muter_id, muted_id, 'mute');
    INSERT INTO fanline.mutes VALUES (muter_id, muted_id) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION fanline.unmute(muter_id bigint, muted_id bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM fanline.mutes known
    WHERE known.muter_id = unmute.muter_id AND known.muted_id = unmute.muted_id;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION fanline.delete_relations_of(erased bigint) RETURNS void LANGUAGE sql AS $$
    SELECT fanline.end_follows(array_agg(follower_id), array_agg(followee_id))
    FROM fanline.follows WHERE follower_id = erased;
    DELETE FROM fanline.follows WHERE followee_id = erased;
    DELETE FROM fanline.follower_counts WHERE user_id = erased;
    DELETE FROM fanline.blocks WHERE blocker_id = erased OR blocked_id = erased;
    DELETE FROM fanline.mutes WHERE muter_id = erased OR muted_id = erased
$$;

CREATE OR REPLACE FUNCTION fanline.pair_fault(user_id bigint, other_id bigint, erased bigint[], verb text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(
        fanline.user_fault(user_id, erased), fanline.user_fault(other_id, erased),
        CASE WHEN user_id = other_id THEN 'a user cannot ' || verb || ' themselves' END)
$$;

CREATE OR REPLACE FUNCTION fanline.count_follows(followee_ids bigint[], created_ats timestamptz[])
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET jit = off AS $$
BEGIN
    PERFORM fanline.count_followers(followee_ids, 1);
    PERFORM fanline.pull_posts_of(followee_ids) WHERE EXISTS (SELECT FROM fanline.posts);
    PERFORM fanline.count_activity(
        followee_ids, created_ats,
        array_fill('follows_gained'::text, ARRAY[cardinality(followee_ids)]));
END
$$;

-- Counts one part of the follows that imports left uncounted. Call it again while it returns true.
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

-- Blocks or mutes, as `verb` says. Of the rows that repeat a pair, all but the first are duplicates.
CREATE OR REPLACE FUNCTION fanline.import_pairs(verb text, user_ids bigint[], other_ids bigint[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(user_ids || other_ids);
BEGIN
    RETURN QUERY
    WITH given AS (
        SELECT place, one, other, coalesce(fanline.pair_fault(one, other, erased, verb), CASE
            WHEN row_number() OVER (PARTITION BY one, other ORDER BY place) > 1 THEN 'duplicate'
        END) AS fault
        FROM unnest(user_ids, other_ids) WITH ORDINALITY given (one, other, place)
    ), blocked AS (
        INSERT INTO fanline.blocks SELECT one, other FROM given WHERE fault IS NULL AND verb = 'block'
        ON CONFLICT DO NOTHING RETURNING *
    ), muted AS (
        INSERT INTO fanline.mutes SELECT one, other FROM given WHERE fault IS NULL AND verb = 'mute'
        ON CONFLICT DO NOTHING RETURNING *
    )
    SELECT place, coalesce(fault, 'duplicate') FROM given
    WHERE fault IS NOT NULL OR (one, other) NOT IN (TABLE blocked UNION ALL TABLE muted) ORDER BY 1;
END
$$;

CREATE OR REPLACE FUNCTION fanline.import_mutes(muter_ids bigint[], muted_ids bigint[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE sql AS $$
    SELECT * FROM fanline.import_pairs('mute', muter_ids, muted_ids)
$$;

-- Like `block`, it ends the follows between the two.
CREATE OR REPLACE FUNCTION fanline.import_blocks(blocker_ids bigint[], blocked_ids bigint[])
RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' AS $$
BEGIN
    RETURN QUERY SELECT * FROM fanline.import_pairs('block', blocker_ids, blocked_ids);
    PERFORM fanline.count_activity(
                followee_ids, NULL, array_fill('follows_lost'::text, ARRAY[cardinality(followee_ids)])),
            fanline.apply_follows(follower_ids, followee_ids)
    FROM fanline.remove_follows(blocker_ids || blocked_ids, blocked_ids || blocker_ids)
    WHERE followee_ids IS NOT NULL;
END
$$;
