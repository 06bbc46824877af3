-- Reading a home timeline. The read itself checks deletes, follows, blocks and mutes, so what is
-- still in a queue cannot show a post that it should not.

-- `OFFSET 0` keeps each check a probe of a primary key, however many rows the reader has there.
CREATE OR REPLACE VIEW fanline.heeded_follows AS
    SELECT follower_id, followee_id FROM fanline.follows
    WHERE NOT EXISTS (
        SELECT FROM fanline.mutes WHERE muter_id = follower_id AND muted_id = followee_id OFFSET 0)
    AND NOT EXISTS (
        SELECT FROM fanline.blocks WHERE blocker_id = follower_id AND blocked_id = followee_id OFFSET 0)
    AND NOT EXISTS (
        SELECT FROM fanline.blocks WHERE blocker_id = followee_id AND blocked_id = follower_id OFFSET 0);

-- Only the authors with the newest posts can reach the page, so one probe each sorts out the rest.
CREATE OR REPLACE FUNCTION fanline.newest_posts(
    authors bigint[], are_pulled boolean, up_to bigint, at_most integer
) RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    SELECT post.id
    FROM (SELECT author FROM unnest(authors) author,
                 fanline.posts_of(author, are_pulled, up_to, 1) newest
          ORDER BY newest.id DESC LIMIT at_most) recent,
         fanline.posts_of(recent.author, are_pulled, up_to, at_most) post
    ORDER BY post.id DESC LIMIT at_most
$$;

-- The followed authors who have pulled posts. It leaps between the two sorted lists, so it costs
-- what the shorter one does.
CREATE OR REPLACE FUNCTION fanline.followed_celebrities(reader bigint) RETURNS TABLE (id bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE leap (celebrity, followee) AS (
        SELECT -2::bigint, -1::bigint
        UNION ALL
        SELECT famous.author_id, followed.followee_id
        FROM leap,
             LATERAL (SELECT author_id FROM fanline.posts
                      WHERE pulled AND author_id > greatest(leap.celebrity, leap.followee - 1)
                      ORDER BY author_id LIMIT 1) famous,
             LATERAL (SELECT followee_id FROM fanline.follows
                      WHERE follower_id BETWEEN reader AND reader AND followee_id >= famous.author_id
                      ORDER BY follower_id, followee_id LIMIT 1) followed
    )
    SELECT celebrity FROM leap WHERE celebrity = followee AND EXISTS (
        SELECT FROM fanline.heeded_follows
        WHERE follower_id = reader AND followee_id = celebrity OFFSET 0)
$$;

-- The newest posts with an id below `before`. Being STABLE, all of it sees one snapshot.
CREATE OR REPLACE FUNCTION fanline.timeline_page(
    reader bigint, page_size integer DEFAULT 20, before bigint DEFAULT NULL
) RETURNS TABLE (id bigint, author_id bigint, body text, created_at timestamptz)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    longest_run CONSTANT integer := 1000;
    up_to bigint := coalesce(before - 1, 9223372036854775807);
    floor bigint := coalesce((SELECT post_id FROM fanline.timeline_floors WHERE user_id = reader), -1);
    found_ids bigint[];
    authors bigint[];
BEGIN
    found_ids := ARRAY(
        SELECT post_id
        FROM (SELECT post_id FROM fanline.timeline_entries
              WHERE user_id = reader AND post_id <= up_to AND post_id > floor
              ORDER BY post_id DESC LIMIT longest_run) entry
        WHERE EXISTS (
            SELECT FROM fanline.posts post
            WHERE post.id = entry.post_id AND post.deleted_at IS NULL
              AND (post.author_id = reader OR EXISTS (
                  SELECT FROM fanline.heeded_follows
                  WHERE follower_id = reader AND followee_id = post.author_id OFFSET 0))
            OFFSET 0)
        ORDER BY post_id DESC LIMIT page_size);

    IF cardinality(found_ids) < page_size THEN
        -- A run of hidden entries ends the stored part just as the floor does.
        floor := greatest(floor, (
            SELECT post_id FROM fanline.timeline_entries WHERE user_id = reader AND post_id <= up_to
            ORDER BY post_id DESC OFFSET longest_run LIMIT 1));
        IF floor >= 0 THEN
            authors := reader || ARRAY(
                SELECT followee_id FROM fanline.heeded_follows WHERE follower_id = reader);
            found_ids := found_ids || ARRAY(
                SELECT id FROM fanline.newest_posts(authors, false, least(up_to, floor), page_size));
        END IF;
    END IF;

    authors := reader || ARRAY(SELECT id FROM fanline.followed_celebrities(reader));
    found_ids := found_ids || ARRAY(
        SELECT id FROM fanline.newest_posts(authors, true, up_to, page_size));
    RETURN QUERY
    SELECT id, author_id, body, created_at FROM fanline.posts WHERE id = ANY (found_ids)
    ORDER BY id DESC LIMIT page_size;
END
$$;
