-- Makes a pass's rows a parcel at once, which spares each a row in `unsent`. Returns false if the
-- subscriber is behind, locked or being filled in. The size is `WINDOW_BYTES`.
CREATE OR REPLACE FUNCTION fanline.make_ready(of_name text, row_ids bigint[], size bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    known fanline.subscribers;
    parcel fanline.parcels;
BEGIN
    SELECT * INTO known FROM fanline.subscribers WHERE name = of_name AND bytes_out < 67108864
    FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO fanline.parcels (cut_at, oldest, bytes, subscriber, id, after, times, ids, is_ready)
    SELECT greatest(clock_timestamp(), known.last_cut_at + '1 microsecond'), now(),
           greatest(size, 4096), of_name, gen_random_uuid(), known.last_parcel,
           array_fill(now(), ARRAY[cardinality(row_ids)]), row_ids, true
    WHERE known.removed_at IS NULL AND NOT EXISTS (
        SELECT FROM fanline.unsent WHERE subscriber = of_name AND is_normal IN (true, false)
        AND published_at < now() - interval '2 seconds'
        UNION ALL SELECT FROM fanline.subscriber_types
        WHERE subscriber = of_name AND flowing AND fill_from IS NOT NULL)
    RETURNING * INTO parcel;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM fanline.note_parcel(parcel);
    RETURN true;
END
$$;

-- Notes claimed outbox rows, which are about to move to the log, for the services that subscribe.
-- Rows with a key must wait for their turn in `unsent`. The size is `PARCEL_BYTES`.
CREATE OR REPLACE FUNCTION fanline.note_unsent(places tid[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    whole record;
    waiting text[] := '{}';
BEGIN
    FOR whole IN
        WITH sent AS MATERIALIZED (
            SELECT id, bytes, event_type, key FROM fanline.outbox
            WHERE ctid = ANY (places) AND target IS NULL)
        SELECT subscriber, array_agg(id) AS ids, sum(bytes + 200) AS size, count(key) AS keyed
        FROM sent JOIN fanline.subscriber_types USING (event_type) WHERE flowing GROUP BY 1
    LOOP
        IF (CASE WHEN whole.keyed > 0 OR whole.size > 1048576 THEN true
                 ELSE NOT fanline.make_ready(whole.subscriber, whole.ids, whole.size) END) THEN
            waiting := waiting || whole.subscriber;
        END IF;
    END LOOP;
    IF waiting <> '{}' THEN
        WITH sent AS MATERIALIZED (
            SELECT id, seq, bytes, vip, event_type, key FROM fanline.outbox
            WHERE ctid = ANY (places) AND target IS NULL)
        INSERT INTO fanline.unsent
            (published_at, id, seq, bytes, is_normal, subscriber, target, event_type, key)
        SELECT now(), id, seq, bytes, NOT vip, subscriber, '', event_type, key
        FROM sent JOIN fanline.subscriber_types USING (event_type)
        WHERE flowing AND subscriber = ANY (waiting);
    END IF;
END
$$;

-- The lowest number of a key that a subscriber is owed, and that is not in the log yet. All lower
-- numbers than a logged one are committed, so none can be missed.
CREATE OR REPLACE FUNCTION fanline.first_unlogged(of_key text, types text[], ordered boolean)
RETURNS TABLE (seq bigint) LANGUAGE sql STABLE AS $$
    SELECT least(
        (SELECT min(seq) FROM fanline.outbox
         WHERE key = of_key AND target IS NULL AND event_type = ANY (types)),
        (SELECT min(seq) FROM fanline.dead_letters
         WHERE ordered AND key = of_key AND state = 'open' AND consumer IS NULL
           AND event_type = ANY (types)),
        9223372036854775807)
$$;

-- The oldest of `unsent`, vip first. A key's rows go in the order of their numbers, so in place of
-- the ones that it meets it takes as many of that key's first. A key that must wait is passed over.
CREATE OR REPLACE FUNCTION fanline.next_unsent(of_name text, ordered boolean, most integer)
RETURNS tid[] LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    types text[] := ARRAY(
        SELECT event_type FROM fanline.subscriber_types WHERE subscriber = of_name AND flowing);
    chosen tid[];
    waiting text[];
    passed text[] := '{}';
BEGIN
    FOR round IN 1..10 LOOP
        WITH met AS MATERIALIZED (
            SELECT place, key, row_number() OVER () AS turn FROM (
                SELECT ctid AS place, key FROM fanline.unsent
                WHERE subscriber = of_name AND (key IS NULL OR key NOT IN (SELECT unnest(passed)))
                ORDER BY is_normal, published_at, id LIMIT most) oldest
        ), taken AS (
            SELECT place, key, turn, NULL AS seq FROM met WHERE key IS NULL
            UNION ALL
            SELECT first.place, key, turn, first.seq
            FROM (SELECT key, count(*) AS events, min(turn) AS turn FROM met
                  WHERE key IS NOT NULL GROUP BY key) wanted
            CROSS JOIN LATERAL (SELECT * FROM fanline.first_unlogged(key, types, ordered) OFFSET 0) bar
            LEFT JOIN LATERAL (
                SELECT ctid AS place, seq FROM fanline.unsent
                WHERE subscriber = of_name AND key = wanted.key AND seq < bar.seq
                ORDER BY seq LIMIT events) first ON true
        )
        SELECT array_agg(place ORDER BY turn, seq) FILTER (WHERE place IS NOT NULL),
               array_agg(key) FILTER (WHERE place IS NULL)
        INTO chosen, waiting FROM taken;
        EXIT WHEN waiting IS NULL OR cardinality(chosen) > most / 2;
        passed := passed || waiting;
    END LOOP;
    RETURN chosen;
END
$$;

-- A parcel's body. It leaves out what has been erased, and the types that may leave no more.
CREATE OR REPLACE FUNCTION fanline.body_of(parcel fanline.parcels) RETURNS bytea LANGUAGE plpgsql
STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET timezone = UTC AS $$
DECLARE
    types text[] := ARRAY(
        SELECT event_type FROM fanline.subscriber_types
        WHERE subscriber = parcel.subscriber AND flowing);
BEGIN
    IF parcel.is_ready THEN  -- Its rows lie together, and have no key.
        RETURN convert_to(coalesce(json_agg(event), '[]')::text, 'UTF8') FROM (
            SELECT event_id AS id, event_type AS type, occurred_at AS at, payload::text AS data, vip,
                   headers
            FROM fanline.event_log
            WHERE published_at = parcel.times[1] AND id = ANY (parcel.ids)
              AND event_type = ANY (types)
        ) event;
    END IF;
    RETURN convert_to(coalesce(json_agg(event), '[]')::text, 'UTF8') FROM (
        SELECT event_id AS id, event_type AS type, occurred_at AS at, payload::text AS data, key,
               vip AND given.target IS NULL AS vip, headers, given.target AS consumer
        FROM unnest(parcel.times, parcel.ids, parcel.targets) AS given (at, row_id, target),
        LATERAL (SELECT * FROM fanline.event_log WHERE published_at = at AND id = row_id OFFSET 0) log
        WHERE event_type = ANY (types)
    ) event;
END
$$;

-- Takes a subscriber's next parcel that is ready, or else makes one, unless it has too much under
-- way or is still being filled in.
-- A parcel counts for at least 4 KB, which also bounds the number that is under way.
CREATE OR REPLACE FUNCTION fanline.cut_parcel(
    of_name text, most_rows integer, most_bytes integer, window_bytes bigint
) RETURNS TABLE (parcel_id text, follows text, body bytea, is_full boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '200ms' AS $$
DECLARE
    known fanline.subscribers;
    parcel fanline.parcels;
    places tid[];
BEGIN
    -- If the commit is lost, its events are sent again.
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE fanline.parcels SET is_ready = false WHERE subscriber = of_name AND cut_at = (
        SELECT cut_at FROM fanline.parcels WHERE subscriber = of_name AND is_ready
        ORDER BY cut_at LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING * INTO parcel;
    IF FOUND THEN
        parcel.is_ready := true;
        RETURN QUERY SELECT parcel.id, parcel.after, fanline.body_of(parcel), EXISTS (
            SELECT FROM fanline.parcels WHERE subscriber = of_name AND is_ready
            UNION ALL SELECT FROM fanline.unsent WHERE subscriber = of_name);
        RETURN;
    END IF;
    SELECT * INTO known FROM fanline.subscribers WHERE name = of_name AND bytes_out < window_bytes
       AND EXISTS (SELECT FROM fanline.unsent WHERE subscriber = of_name) FOR NO KEY UPDATE;
    IF NOT FOUND OR EXISTS (
        SELECT FROM fanline.subscriber_types
        WHERE subscriber = of_name AND flowing AND fill_from IS NOT NULL
    ) THEN
        RETURN;
    END IF;
    places := fanline.next_unsent(of_name, known.ordered, most_rows);
    WITH sized AS MATERIALIZED (
        SELECT *, sum(size) OVER (ORDER BY turn) - size < most_bytes AS fits
        FROM unnest(places) WITH ORDINALITY AS given (place, turn), LATERAL (
            SELECT published_at, id, nullif(target, '') AS target, bytes + 200 AS size
            FROM fanline.unsent WHERE ctid = place OFFSET 0) found
    ), taken AS (
        DELETE FROM fanline.unsent WHERE ctid = ANY (ARRAY(SELECT place FROM sized WHERE fits))
    )
    INSERT INTO fanline.parcels (cut_at, oldest, bytes, subscriber, id, after, times, ids, targets)
    SELECT greatest(clock_timestamp(), known.last_cut_at + '1 microsecond'), min(published_at),
           greatest(sum(size), 4096), of_name, gen_random_uuid(), known.last_parcel,
           array_agg(published_at ORDER BY turn), array_agg(id ORDER BY turn),
           CASE WHEN count(target) > 0 THEN array_agg(target ORDER BY turn) END
    FROM sized WHERE fits HAVING count(*) > 0 RETURNING * INTO parcel;
    IF FOUND THEN
        PERFORM fanline.note_parcel(parcel);
        RETURN QUERY SELECT parcel.id, parcel.after, fanline.body_of(parcel),
                            cardinality(places) > most_rows / 2 OR parcel.bytes >= most_bytes;
    END IF;
END
$$;

-- The log must keep a subscriber's types from this time on. Null if it has stored all.
CREATE OR REPLACE FUNCTION fanline.oldest_unstored(of_name text) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT least(
        (SELECT min(published_at) FROM fanline.unsent WHERE subscriber = of_name AND is_normal = true),
        (SELECT min(published_at) FROM fanline.unsent WHERE subscriber = of_name AND is_normal = false),
        (SELECT min(oldest) FROM fanline.parcels WHERE subscriber = of_name
         AND cut_at > (SELECT stored_until FROM fanline.subscribers WHERE name = of_name)),
        (SELECT min(fill_from) FROM fanline.subscriber_types WHERE subscriber = of_name AND flowing))
$$;

CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.parcels
EXECUTE FUNCTION fanline.refuse_in_copy();
