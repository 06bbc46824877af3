-- Stored timelines, and all that writes them. Every function reads the current state of posts and
-- follows, so events may come twice and in any order.

-- Whoever adds entries shares one of two locks: 'fan_out' for a new post, 'backfill' for a new follow.
CREATE OR REPLACE FUNCTION fanline.timeline_lock(work text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('fanline.timeline.' || work, 0)
$$;

-- Waits for the writers who may have read the state before a deletion. Later ones see it.
CREATE OR REPLACE FUNCTION fanline.await_timeline_writers() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    work text;
BEGIN
    FOREACH work IN ARRAY ARRAY['backfill', 'fan_out'] LOOP
        BEGIN
            PERFORM pg_advisory_xact_lock(fanline.timeline_lock(work));
            RAISE SQLSTATE 'RB000';  -- Rolling the block back gives the lock up at once.
        EXCEPTION WHEN SQLSTATE 'RB000' THEN
        END;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION fanline.raise_floors(user_ids bigint[], post_ids bigint[]) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO fanline.timeline_floors AS known (user_id, post_id)
    SELECT reader, max(post) FROM unnest(user_ids, post_ids) given (reader, post)
    GROUP BY reader ORDER BY reader
    ON CONFLICT (user_id) DO UPDATE SET post_id = excluded.post_id
    WHERE known.post_id < excluded.post_id
$$;

-- The range on the author keeps the planner from walking all posts in the order of their ids.
CREATE OR REPLACE FUNCTION fanline.posts_of(author bigint, are_pulled boolean, up_to bigint, at_most integer)
RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    SELECT id FROM fanline.posts
    WHERE pulled = are_pulled AND author_id BETWEEN author AND author AND id <= up_to
      AND deleted_at IS NULL
    ORDER BY author_id DESC, id DESC LIMIT at_most
$$;

-- Those of the posts that have entries to add or remove. A batch does the smallest audiences
-- itself, up to five chunks' worth, and leaves the others to `timeline_chunk`.
CREATE OR REPLACE FUNCTION fanline.plan_audiences(post_ids bigint[], are_deleted boolean)
RETURNS TABLE (id bigint, author_id bigint, chunked boolean) LANGUAGE sql STABLE AS $$
    SELECT post.id, post.author_id,
           coalesce(post.followers > chunk OR sum(post.followers) OVER smaller > 5 * chunk, false)
    FROM (SELECT id, author_id, CASE
                 WHEN NOT EXISTS (SELECT FROM fanline.uncounted_follows)
                 THEN (SELECT followers FROM fanline.follower_counts WHERE user_id = author_id)
                 ELSE (SELECT count(*) FROM (
                     SELECT FROM fanline.follows WHERE followee_id = author_id
                     LIMIT (SELECT chunk_followers + 1::bigint FROM fanline.feed_settings)) some_of)
                 END AS followers
          FROM fanline.posts
          WHERE id = ANY (post_ids) AND pulled IS NOT TRUE AND (deleted_at IS NOT NULL) = are_deleted
          OFFSET 0) post,
         (SELECT (SELECT chunk_followers::bigint FROM fanline.feed_settings)) setting (chunk)
    WINDOW smaller AS (ORDER BY post.followers NULLS FIRST ROWS UNBOUNDED PRECEDING)
$$;

CREATE OR REPLACE FUNCTION fanline.readers_of(author bigint, with_followers boolean)
RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    SELECT author
    UNION ALL
    SELECT follower_id FROM fanline.follows WHERE followee_id = author AND with_followers
    OFFSET 0
$$;

-- ON CONFLICT searches the index twice for every row, and an entry of a new post is seldom there.
CREATE OR REPLACE FUNCTION fanline.add_entries(user_ids bigint[], post_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanline.timeline_entries SELECT unnest(user_ids), unnest(post_ids);
EXCEPTION WHEN unique_violation THEN
    INSERT INTO fanline.timeline_entries SELECT unnest(user_ids), unnest(post_ids)
    ON CONFLICT DO NOTHING;
END
$$;

-- Returns the posts whose followers are left for chunks.
CREATE OR REPLACE FUNCTION fanline.fan_out_posts(post_ids bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET work_mem = '16MB' AS $$
DECLARE
    readers bigint[];
    posts bigint[];
    chunked_posts bigint[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('fan_out'));
    WITH post AS MATERIALIZED (SELECT * FROM fanline.plan_audiences(post_ids, false))
    SELECT array_agg(reader), array_agg(id), ARRAY(SELECT id FROM post WHERE chunked)
    INTO readers, posts, chunked_posts
    FROM (SELECT reader.id, post.id
          FROM post, fanline.readers_of(post.author_id, NOT post.chunked) reader
          ORDER BY 1, 2) entry (reader, id);
    PERFORM fanline.add_entries(readers, posts);
    RETURN QUERY SELECT unnest(chunked_posts);
END
$$;

-- `fan_out_posts` in reverse, for deleted posts.
CREATE OR REPLACE FUNCTION fanline.withdraw_posts(post_ids bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off AS $$
BEGIN
    PERFORM fanline.await_timeline_writers();
    RETURN QUERY
    WITH post AS MATERIALIZED (SELECT * FROM fanline.plan_audiences(post_ids, true)),
    removed AS (
        DELETE FROM fanline.timeline_entries
        USING (SELECT reader.id, post.id
               FROM post, fanline.readers_of(post.author_id, NOT post.chunked) reader
               ORDER BY 1, 2) stale (reader, post)
        WHERE user_id = stale.reader AND post_id = stale.post
    )
    SELECT id FROM post WHERE chunked;
END
$$;

-- Adds the post for the next chunk of followers, or removes it if it is deleted by now.
-- Returns the follower to go on after, or null at the end.
CREATE OR REPLACE FUNCTION fanline.timeline_chunk(of_post bigint, after_follower bigint)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    chunk integer := (SELECT chunk_followers FROM fanline.feed_settings);
    post record;
    readers bigint[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('fan_out'));
    SELECT author_id, deleted_at INTO post FROM fanline.posts WHERE id = of_post;
    -- As in `posts_of`, the range leaves one index that gives this order.
    readers := ARRAY(
        SELECT follower_id FROM fanline.follows
        WHERE followee_id BETWEEN post.author_id AND post.author_id AND follower_id > after_follower
        ORDER BY followee_id, follower_id LIMIT chunk);
    IF post.deleted_at IS NULL THEN
        INSERT INTO fanline.timeline_entries (user_id, post_id) SELECT unnest(readers), of_post
        ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM fanline.timeline_entries WHERE user_id = ANY (readers) AND post_id = of_post;
    END IF;
    RETURN readers[chunk];
END
$$;

-- For those of the follows that exist. Where an author has more posts than a backfill takes, the
-- floor rises to the newest that is left out.
CREATE OR REPLACE FUNCTION fanline.backfill(follower_ids bigint[], followee_ids bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET work_mem = '64MB' AS $$
DECLARE
    depth integer := (SELECT backfill_posts FROM fanline.feed_settings);
    cut_readers bigint[];
    cut_posts bigint[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('backfill'));
    WITH author AS MATERIALIZED (
        SELECT followee, array_agg(follower) AS followers,
               ARRAY(SELECT id FROM fanline.posts_of(followee, false, 9223372036854775807, depth + 1))
               AS posts
        FROM unnest(follower_ids, followee_ids) pair (follower, followee) GROUP BY followee
    ), wanted AS MATERIALIZED (
        SELECT reader, posts,
               coalesce((SELECT post_id FROM fanline.timeline_floors WHERE user_id = reader), -1)
               AS floor
        FROM author, unnest(followers) reader
        WHERE posts <> '{}' AND EXISTS (
            SELECT FROM fanline.follows WHERE followee_id = followee AND follower_id = reader OFFSET 0)
    ), added AS (
        INSERT INTO fanline.timeline_entries (user_id, post_id)
        SELECT reader, post FROM wanted, unnest(posts[:depth]) post WHERE post > floor
        ORDER BY 1, 2 ON CONFLICT DO NOTHING
    )
    SELECT array_agg(reader), array_agg(posts[depth + 1]) INTO cut_readers, cut_posts
    FROM wanted WHERE posts[depth + 1] > floor;
    PERFORM fanline.raise_floors(cut_readers, cut_posts);
END
$$;

-- Makes the timelines agree with these follows, whether they exist or not. The backfill comes
-- second and so sees a follow that was renewed during the purge; a later one waits for its rows.
CREATE OR REPLACE FUNCTION fanline.apply_follows(follower_ids bigint[], followee_ids bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('backfill'));
    DELETE FROM fanline.timeline_entries USING (
        SELECT follower, post.id
        FROM unnest(follower_ids, followee_ids) pair (follower, followee),
             LATERAL (SELECT id FROM fanline.posts
                      WHERE NOT pulled AND author_id = followee AND id >= (
                          SELECT min(post_id) FROM fanline.timeline_entries WHERE user_id = follower)
                      OFFSET 0) post
        WHERE follower <> followee AND NOT EXISTS (
            SELECT FROM fanline.follows WHERE followee_id = followee AND follower_id = follower OFFSET 0)
        ORDER BY 1, 2
    ) stale (reader, post)
    WHERE user_id = stale.reader AND post_id = stale.post;
    PERFORM fanline.backfill(follower_ids, followee_ids);
END
$$;

-- An import builds timelines before its rows are committed, so a worker could miss its follows
-- while it misses the worker's post, or the reverse. It therefore keeps such workers waiting.
CREATE OR REPLACE FUNCTION fanline.backfill_imported(follower_ids bigint[], followee_ids bigint[])
RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(fanline.timeline_lock('fan_out'));
    SELECT fanline.backfill(follower_ids, followee_ids) WHERE EXISTS (SELECT FROM fanline.posts)
$$;

CREATE OR REPLACE FUNCTION fanline.fan_out_imported(post_ids bigint[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET work_mem = '64MB' AS $$
DECLARE
    cap integer := (SELECT timeline_cap FROM fanline.feed_settings);
    cut_readers bigint[];
    cut_posts bigint[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('fan_out'));
    PERFORM pg_advisory_xact_lock(fanline.timeline_lock('backfill'));
    WITH ranked AS MATERIALIZED (
        SELECT reader.id AS reader, post.id AS post,
               row_number() OVER (PARTITION BY reader.id ORDER BY post.id DESC) AS place
        FROM fanline.posts post, fanline.readers_of(post.author_id, true) reader
        WHERE post.id = ANY (post_ids) AND post.pulled IS NOT TRUE
    ), added AS (
        INSERT INTO fanline.timeline_entries (user_id, post_id)
        SELECT reader, post FROM ranked WHERE place <= cap ORDER BY 1, 2 ON CONFLICT DO NOTHING
    )
    SELECT array_agg(reader), array_agg(post) INTO cut_readers, cut_posts
    FROM ranked WHERE place = cap + 1;
    PERFORM fanline.raise_floors(cut_readers, cut_posts);
END
$$;

-- Removes the entries of posts that are deleted or erased, and returns how many.
CREATE OR REPLACE FUNCTION fanline.prune_timelines(user_ids bigint[]) RETURNS bigint LANGUAGE sql
SET enable_seqscan = off SET jit = off AS $$
    WITH removed AS (
        DELETE FROM fanline.timeline_entries
        WHERE user_id = ANY (user_ids) AND NOT EXISTS (
            SELECT FROM fanline.posts WHERE id = post_id AND deleted_at IS NULL OFFSET 0)
        RETURNING 1
    )
    SELECT count(*) FROM removed
$$;

-- For those of the users who are erased. Their follows and posts are gone, so nothing adds more.
CREATE OR REPLACE FUNCTION fanline.erase_timelines(user_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    erased bigint[] := ARRAY(
        SELECT id FROM fanline.users WHERE id = ANY (user_ids) AND erased_at IS NOT NULL);
BEGIN
    PERFORM fanline.await_timeline_writers();
    DELETE FROM fanline.timeline_entries WHERE user_id = ANY (erased);
    DELETE FROM fanline.timeline_floors WHERE user_id = ANY (erased);
END
$$;

-- One step of the trim pass: the timelines after a user, until it has met about `at_most` entries.
-- `last_user` is where to go on, or null at the end.
CREATE OR REPLACE FUNCTION fanline.trim_timelines(
    after_user bigint DEFAULT -1, at_most integer DEFAULT 50000,
    OUT last_user bigint, OUT timelines bigint, OUT removed bigint
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    cap integer := (SELECT timeline_cap FROM fanline.feed_settings);
    readers bigint[];
    met bigint;
BEGIN
    PERFORM pg_advisory_xact_lock_shared(fanline.timeline_lock('backfill'));
    SELECT array_agg(DISTINCT user_id), count(*), max(user_id) INTO readers, met, last_user
    FROM (SELECT user_id FROM fanline.timeline_entries WHERE user_id > after_user
          ORDER BY user_id LIMIT at_most) run;
    timelines := coalesce(cardinality(readers), 0);
    last_user := CASE WHEN met = at_most THEN last_user END;
    removed := fanline.prune_timelines(readers);

    PERFORM fanline.raise_floors(array_agg(reader), array_agg(beyond.post_id))
    FROM unnest(readers) reader,
         LATERAL (SELECT post_id FROM fanline.timeline_entries WHERE user_id = reader
                  ORDER BY post_id DESC OFFSET cap LIMIT 1) beyond;
    DELETE FROM fanline.timeline_entries entry USING fanline.timeline_floors floor
    WHERE floor.user_id = ANY (readers) AND entry.user_id = ANY (readers)
      AND entry.user_id = floor.user_id AND entry.post_id <= floor.post_id;
    GET DIAGNOSTICS met = ROW_COUNT;
    removed := removed + met;
END
$$;
