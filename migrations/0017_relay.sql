-- Events that nobody subscribes to, and a claim that passes over what the broker refuses.

-- What was published of a type while it had no subscriber. The row goes when it gets one.
CREATE TABLE fanline.unsubscribed (
    event_type text COLLATE "C" PRIMARY KEY,
    events     bigint NOT NULL,
    -- The `published_at` of the first and the last.
    first_at   timestamptz NOT NULL,
    last_at    timestamptz NOT NULL
) WITH (fillfactor = 50);

-- A subscription that began after the pass did is not owed its events, so they are counted too.
-- The types go in sorted, so that two relays cannot deadlock.
CREATE OR REPLACE FUNCTION fanline.move_to_log(places tid[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    unwanted text[];
BEGIN
    WITH sent AS (DELETE FROM fanline.outbox WHERE ctid = ANY (places) RETURNING *),
    logged AS (
        INSERT INTO fanline.event_log
            (id, event_id, event_type, payload, bytes, occurred_at, target, vip, headers)
        SELECT id, event_id, event_type, payload, bytes, occurred_at, target, vip, headers FROM sent
    )
    SELECT ARRAY(
        SELECT event_type FROM sent
        WHERE target IS NULL AND event_type <> ALL (ARRAY(
            SELECT event_type FROM fanline.subscriptions WHERE since <= now()))
    ) INTO unwanted;
    IF unwanted <> '{}' THEN
        INSERT INTO fanline.unsubscribed AS known
        SELECT type, count(*), now(), now() FROM unnest(unwanted) type GROUP BY 1 ORDER BY 1
        ON CONFLICT (event_type) DO UPDATE
        SET events = known.events + excluded.events,
            first_at = least(known.first_at, now()), last_at = greatest(known.last_at, now());
    END IF;
END
$$;

-- A function of its own, so that a claim which meets no target does not pay to set up the join.
CREATE FUNCTION fanline.active_subscriptions() RETURNS TABLE (of_consumer text, of_type text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT name, event_type FROM fanline.subscriptions
    JOIN fanline.consumers ON name = consumer AND retired_at IS NULL;
END
$$;

DROP FUNCTION fanline.claim_outbox(timestamptz, timestamptz, integer, integer);

-- Begins a relay's pass, and claims each lane's due rows from its mark on, as JSON arrays in the
-- order of the relay's `_Row`. SKIP LOCKED lets several relays share the table. Each lane has its
-- own limits, so neither starves, and its own targets to pass over, where '' stands for no target.
-- Scans are ruled out, or a plan made for an empty outbox would meet a burst. The lock is
-- `PUBLISHING_LOCK`, and the largest inline payload `MAX_INLINE_BYTES`.
CREATE FUNCTION fanline.claim_outbox(
    vip_mark timestamptz, normal_mark timestamptz, lane_rows integer, lane_bytes integer,
    vip_skipped text[] DEFAULT '{}', normal_skipped text[] DEFAULT '{}'
) RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan SET timezone = UTC AS $$
BEGIN
    -- The commit need not wait for the disk: if it is lost, the rows are back and are sent again.
    PERFORM set_config('synchronous_commit', 'off', true),
            set_config('idle_in_transaction_session_timeout', '45s', true),
            pg_advisory_xact_lock_shared(hashtext('fanline'), hashtext('publishing'));
    RETURN coalesce(json_agg(json_build_array(
        place, id, event_id, event_type, occurred_at, available_at, target, vip, bytes,
        CASE WHEN bytes <= 1048576 THEN payload::text END,
        CASE WHEN headers IS NOT NULL THEN (
            SELECT json_object_agg(key, value) FROM jsonb_each(headers)
            WHERE jsonb_typeof(value) = 'string') END,
        target IS NULL OR (target, event_type) IN (SELECT * FROM fanline.active_subscriptions())
    )), '[]')
    FROM (VALUES (true, vip_mark, vip_skipped), (false, normal_mark, normal_skipped))
        AS lane (is_vip, mark, skipped),
    LATERAL (
        SELECT *, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before
        FROM (
            SELECT ctid AS place, * FROM fanline.outbox
            WHERE vip = lane.is_vip AND available_at BETWEEN lane.mark AND statement_timestamp()
              AND coalesce(target, '') <> ALL (lane.skipped)
            ORDER BY available_at, id LIMIT lane_rows
            FOR UPDATE SKIP LOCKED
        ) locked
    ) due
    WHERE bytes_before < lane_bytes;
END
$$;
