-- Adds an event for each payload, and returns how many. Null, as `array_agg` gives for no rows, is
-- none. Call it once for a set: each call pays for the start of an INSERT.
CREATE OR REPLACE FUNCTION fanline.emit_many(
    event_type text, payloads json[], event_ids text[] DEFAULT NULL, target text DEFAULT NULL,
    vip boolean DEFAULT false, occurred_at timestamptz DEFAULT NULL,
    available_at timestamptz DEFAULT NULL
) RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip, occurred_at, available_at)
    SELECT coalesce(id, fanline.uuid7()), event_type, payload, target, vip,
           coalesce(occurred_at, clock_timestamp()), coalesce(available_at, clock_timestamp())
    FROM (SELECT unnest(event_ids), unnest(payloads)) AS event (id, payload);
    RETURN coalesce(cardinality(payloads), 0);
END
$$;

-- Begins a relay's pass, and claims each lane's due rows from its mark on, as JSON arrays in the
-- order of the relay's `Row`. SKIP LOCKED lets several relays share the table. Each lane has its
-- own limits, so neither starves, and its own targets to pass over, where '' stands for no target.
-- Scans are ruled out, or a plan made for an empty outbox would meet a burst. The lock is
-- `PUBLISHING_LOCK`, and the largest inline payload `MAX_INLINE_BYTES`.
CREATE OR REPLACE FUNCTION fanline.claim_outbox(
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
            SELECT json_object_agg(key, value) FROM jsonb_each_text(headers)
            WHERE value IS NOT NULL) END,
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

-- For a claimed row whose target has been renamed. Returns whether that was so.
CREATE OR REPLACE FUNCTION fanline.follow_rename(place tid) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE fanline.outbox SET target = renamed_to FROM fanline.consumers
    WHERE outbox.ctid = place AND name = target AND renamed_to IS NOT NULL;
    RETURN FOUND;
END
$$;

-- Removes rows that this transaction has claimed.
CREATE OR REPLACE FUNCTION fanline.delete_claimed(places tid[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    DELETE FROM fanline.outbox WHERE ctid = ANY (places);
END
$$;

CREATE OR REPLACE FUNCTION fanline.has_due_rows() RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanline.outbox WHERE vip IN (true, false) AND available_at <= now());
END
$$;

-- The `available_at` for a row that follows from an event of that time. If the event has only just
-- left a backlog, the row need not wait through it again. An older event's goes to the back, so
-- that a consumer which catches up cannot keep new events from being published.
CREATE OR REPLACE FUNCTION fanline.turn_in_outbox(caused_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN caused_at >= front - interval '2 seconds' THEN front ELSE now() END
    FROM least(now(), (SELECT min(available_at) FROM fanline.outbox WHERE vip = false)) front
$$;
