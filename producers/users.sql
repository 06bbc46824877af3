-- Follows, blocks and mutes, and the erasure of a user. Each returns whether it changed anything.

CREATE OR REPLACE VIEW fanline.celebrities AS
    SELECT user_id FROM fanline.follower_counts
    WHERE followers >= (SELECT celebrity_followers FROM fanline.feed_settings);

CREATE OR REPLACE FUNCTION fanline.refuse(status integer, reason text) RETURNS void LANGUAGE plpgsql
AS $$
BEGIN
    RAISE USING ERRCODE = 'RF' || status, MESSAGE = reason;
END
$$;

-- Writers share a user's lock and an erasure takes it alone. Users share 256 locks, so that a
-- transaction of any size fits PostgreSQL's lock table.
CREATE OR REPLACE FUNCTION fanline.user_lock(user_id bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$
    SELECT hashtextextended('fanline.user', 0) # (user_id & 255)
$$;

-- Refuses an erased user, and holds off an erasure until the caller's transaction ends.
CREATE OR REPLACE FUNCTION fanline.require_user(user_id bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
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

CREATE OR REPLACE FUNCTION fanline.require_pair(user_id bigint, other_id bigint, verb text)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF user_id = other_id THEN
        PERFORM fanline.refuse(422, format('A user cannot %s themselves.', verb));
    END IF;
    PERFORM fanline.require_user(user_id), fanline.require_user(other_id);
END
$$;

-- Adds `step` to a user's count once for each time that the user is listed.
CREATE OR REPLACE FUNCTION fanline.count_followers(followee_ids bigint[], step integer) RETURNS void
LANGUAGE plpgsql AS $$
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
RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanline.outbox (event_type, payload)
    SELECT 'follow.deleted',
           json_build_object('follower_id', pair.follower::text, 'followee_id', pair.followee::text)
    FROM fanline.remove_follows(follower_ids, followee_ids) removed,
         unnest(removed.follower_ids, removed.followee_ids) pair (follower, followee);
    RETURN FOUND;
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
    INSERT INTO fanline.outbox (event_type, payload)
    VALUES ('follow.created',
            json_build_object('follower_id', follower_id::text, 'followee_id', followee_id::text));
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
CREATE OR REPLACE FUNCTION fanline.block(blocker_id bigint, blocked_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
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
CREATE OR REPLACE FUNCTION fanline.mute(muter_id bigint, muted_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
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

-- Leaves only the tombstone in `users`. The consumers purge their own tables on `user.erased`.
-- Writers queue up behind its wait for the lock, so that wait has a limit.
CREATE OR REPLACE FUNCTION fanline.erase_user(user_id bigint) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '10s' AS $$
#variable_conflict use_variable
DECLARE
    followees bigint[];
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
    INSERT INTO fanline.outbox (event_type, payload)
    SELECT 'audience.erased', json_build_object('follower_ids', array_agg(follower_id::text))
    FROM (SELECT follower_id, row_number() OVER () / 100 AS part
          FROM fanline.follows WHERE followee_id = user_id) audience
    WHERE EXISTS (SELECT FROM fanline.posts WHERE NOT pulled AND author_id = user_id)
      AND NOT EXISTS (SELECT FROM fanline.celebrities famous WHERE famous.user_id = user_id)
    GROUP BY part;

    followees := ARRAY(SELECT followee_id FROM fanline.follows WHERE follower_id = user_id);
    PERFORM fanline.end_follows(array_fill(user_id, ARRAY[cardinality(followees)]), followees);
    DELETE FROM fanline.follows WHERE followee_id = user_id;
    DELETE FROM fanline.follower_counts counted WHERE counted.user_id = user_id;
    DELETE FROM fanline.blocks WHERE blocker_id = user_id OR blocked_id = user_id;
    DELETE FROM fanline.mutes WHERE muter_id = user_id OR muted_id = user_id;
    DELETE FROM fanline.idempotency_keys WHERE author_id = user_id;
    -- Moves the sequence past the posts' ids, so that none is given out again.
    PERFORM fanline.next_post_id();
    DELETE FROM fanline.posts WHERE pulled IN (false, true) AND author_id = user_id;
    PERFORM fanline.delete_devices_of(user_id);
    INSERT INTO fanline.outbox (event_type, payload)
    VALUES ('user.erased', json_build_object('user_id', user_id::text));
    RETURN true;
END
$$;
