-- Exact counts: per author, per author and hour, and per hour. Hours are in UTC.

-- Every writer takes the tables in this order and their rows sorted, so none can deadlock.
CREATE OR REPLACE FUNCTION fanline.add_counts(counts fanline.author_hours[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanline.author_totals AS known
    SELECT author_id, sum(posts), sum(deletes), sum(follows_gained), sum(follows_lost), sum(pushes)
    FROM unnest(counts) GROUP BY author_id ORDER BY author_id
    ON CONFLICT (author_id) DO UPDATE
    SET posts = known.posts + excluded.posts, deletes = known.deletes + excluded.deletes,
        follows_gained = known.follows_gained + excluded.follows_gained,
        follows_lost = known.follows_lost + excluded.follows_lost,
        pushes = known.pushes + excluded.pushes;

    INSERT INTO fanline.author_hours AS known
    SELECT * FROM unnest(counts) WHERE isfinite(hour) ORDER BY author_id, hour
    ON CONFLICT (author_id, hour) DO UPDATE
    SET posts = known.posts + excluded.posts, deletes = known.deletes + excluded.deletes,
        follows_gained = known.follows_gained + excluded.follows_gained,
        follows_lost = known.follows_lost + excluded.follows_lost,
        pushes = known.pushes + excluded.pushes;

    INSERT INTO fanline.hourly_totals AS known
    SELECT hour, sum(posts), sum(deletes), sum(follows_gained), sum(follows_lost), sum(pushes)
    FROM unnest(counts) GROUP BY hour ORDER BY hour
    ON CONFLICT (hour) DO UPDATE
    SET posts = known.posts + excluded.posts, deletes = known.deletes + excluded.deletes,
        follows_gained = known.follows_gained + excluded.follows_gained,
        follows_lost = known.follows_lost + excluded.follows_lost,
        pushes = known.pushes + excluded.pushes;
END
$$;

-- Row by row: whose, when (null if unknown), which column, and how many (null for one).
-- It shares a lock with `erase_counts`, so it either sees a tombstone or is purged afterwards.
CREATE OR REPLACE FUNCTION fanline.count_activity(
    author_ids bigint[], times timestamptz[], measures text[], amounts integer[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET work_mem = '32MB'
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtextextended('fanline.analytics', 0));
    PERFORM fanline.add_counts(ARRAY(
        SELECT ROW(
            author, hour,
            coalesce(sum(amount) FILTER (WHERE measure = 'posts'), 0),
            coalesce(sum(amount) FILTER (WHERE measure = 'deletes'), 0),
            coalesce(sum(amount) FILTER (WHERE measure = 'follows_gained'), 0),
            coalesce(sum(amount) FILTER (WHERE measure = 'follows_lost'), 0),
            coalesce(sum(amount) FILTER (WHERE measure = 'pushes'), 0)
        )::fanline.author_hours
        FROM (SELECT author, measure, coalesce(amount, 1) AS amount,
                     coalesce(date_bin('1 hour', at, '0001-01-01Z'), '-infinity') AS hour
              FROM unnest(author_ids, times, measures, amounts) given (author, at, measure, amount)
             ) activity
        GROUP BY author, hour
        HAVING NOT EXISTS (
            SELECT FROM fanline.users WHERE id = author AND erased_at IS NOT NULL OFFSET 0)));
END
$$;

-- For those of the users who are erased. Their part leaves the hourly totals too, which are thus
-- the same whether an event was counted before the erasure or dropped after it.
CREATE OR REPLACE FUNCTION fanline.erase_counts(user_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    erased bigint[] := ARRAY(
        SELECT id FROM fanline.users WHERE id = ANY (user_ids) AND erased_at IS NOT NULL);
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('fanline.analytics', 0));
    PERFORM fanline.add_counts(ARRAY(
        SELECT ROW(author_id, hour, -posts, -deletes, -follows_gained, -follows_lost, -pushes
               )::fanline.author_hours
        FROM fanline.author_hours WHERE author_id = ANY (erased)));
    -- What remains in their totals has no time.
    PERFORM fanline.add_counts(ARRAY(
        SELECT ROW(author_id, '-infinity', -posts, -deletes, -follows_gained, -follows_lost, -pushes
               )::fanline.author_hours
        FROM fanline.author_totals WHERE author_id = ANY (erased)));
    DELETE FROM fanline.author_hours WHERE author_id = ANY (erased);
    DELETE FROM fanline.author_totals WHERE author_id = ANY (erased);
END
$$;

-- Gives up the time of counts older than `cutoff`: they move to the hour '-infinity', so no total
-- changes. Returns a row for each that it removed. Call it again while those are `at_most`.
CREATE OR REPLACE FUNCTION fanline.expire_author_hours(cutoff timestamptz, at_most integer)
RETURNS SETOF bigint LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    -- Found before the lock is taken, since the search can be long and mostly finds nothing.
    due fanline.author_hours[] := ARRAY(
        SELECT counts FROM fanline.author_hours counts WHERE hour < cutoff LIMIT at_most);
BEGIN
    IF cardinality(due) = 0 THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('fanline.analytics', 0));
    PERFORM fanline.add_counts(ARRAY(
        SELECT ROW(author_id, moved.hour, sign * known.posts, sign * known.deletes,
                   sign * known.follows_gained, sign * known.follows_lost, sign * known.pushes
               )::fanline.author_hours
        FROM unnest(due) aged JOIN fanline.author_hours known USING (author_id, hour),
             LATERAL (VALUES (known.hour, -1), ('-infinity', 1)) moved (hour, sign)));
    RETURN QUERY
    DELETE FROM fanline.author_hours known USING unnest(due) aged
    WHERE (known.author_id, known.hour) = (aged.author_id, aged.hour) RETURNING known.author_id;
END
$$;

-- The same for the hours that `expire_author_hours` has emptied.
CREATE OR REPLACE FUNCTION fanline.expire_hourly_totals(cutoff timestamptz, at_most integer)
RETURNS SETOF timestamptz LANGUAGE sql AS $$
    DELETE FROM fanline.hourly_totals WHERE hour = ANY (ARRAY(
        SELECT hour FROM fanline.hourly_totals
        WHERE hour < cutoff AND (posts, deletes, follows_gained, follows_lost, pushes) = (0, 0, 0, 0, 0)
        LIMIT at_most FOR UPDATE SKIP LOCKED))
    RETURNING hour
$$;
