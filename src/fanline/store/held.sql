-- A gate's count and its held rows change together, and commit only while the gate is locked.
-- Whoever waits for several gates locks them in the order of their unique key, and whoever takes
-- events waits for none. All is by index, or a plan made for an empty table would scan a full one.

CREATE OR REPLACE FUNCTION fanline.count_in(
    of_consumer text, of_handler text, is_key boolean, first_reason text, gate_values text[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO fanline.gates AS known (consumer, handler, for_key, value, events, open_at, reason)
    SELECT of_consumer, of_handler, is_key, value, count(*), now(), first_reason
    FROM unnest(gate_values) AS value GROUP BY value ORDER BY value COLLATE "C"
    ON CONFLICT (consumer, for_key, value, handler) DO UPDATE
    SET events = known.events + excluded.events,
        since = CASE WHEN known.events = 0 THEN now() ELSE known.since END,
        -- A new event may be the one that a key waits for, but it makes no limit end sooner.
        open_at = CASE WHEN is_key THEN least(known.open_at, now()) ELSE coalesce(known.open_at, now()) END;
END
$$;

-- Holds one handler's events. A limit's gate that has events is not about to go, so it is locked
-- only after the insert, and its events go on starting meanwhile.
CREATE OR REPLACE FUNCTION fanline.hold(
    of_consumer text, of_handler text, is_key boolean, first_reason text, gate_values text[],
    ranks bigint[], ids text[], types text[], vips boolean[], header_sets json[], bodies bytea[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    -- An erased event is stored nowhere, and a copy of one that waits for its key adds nothing.
    needless bigint[] := ARRAY(
        SELECT place FROM unnest(ids, types) WITH ORDINALITY AS given (id, type, place)
        WHERE (is_key OR EXISTS (SELECT FROM fanline.erased)) AND EXISTS (
            SELECT FROM fanline.erased WHERE event_id = given.id COLLATE "C"
            UNION ALL
            SELECT FROM fanline.held
            WHERE is_key AND consumer = of_consumer AND event_id = given.id COLLATE "C"
              AND (event_type = given.type COLLATE "C" AND rank = ranks[place] AND taken_by IS NULL) IS TRUE
            OFFSET 0));
    locks_first boolean;
BEGIN
    IF needless <> '{}' THEN
        SELECT array_agg(value), array_agg(rank), array_agg(id), array_agg(type), array_agg(vip),
               array_agg(headers), array_agg(body)
        INTO gate_values, ranks, ids, types, vips, header_sets, bodies
        FROM unnest(gate_values, ranks, ids, types, vips, header_sets, bodies)
             WITH ORDINALITY AS given (value, rank, id, type, vip, headers, body, place)
        WHERE place NOT IN (SELECT unnest(needless));
    END IF;
    locks_first := is_key OR EXISTS (
        SELECT FROM (SELECT DISTINCT unnest(gate_values)) given (value) WHERE NOT EXISTS (
            SELECT FROM fanline.gates WHERE consumer = of_consumer AND NOT for_key
            AND value = given.value COLLATE "C" AND handler = of_handler AND events > 0 OFFSET 0));
    IF locks_first THEN
        PERFORM fanline.count_in(of_consumer, of_handler, is_key, first_reason, gate_values);
    END IF;
    WITH gate_of AS MATERIALIZED (
        SELECT jsonb_object_agg(value, (
            SELECT id FROM fanline.gates WHERE consumer = of_consumer AND for_key = is_key
            AND value = given.value COLLATE "C" AND handler = of_handler)) AS by_value
        FROM (SELECT DISTINCT unnest(gate_values)) given (value)
    )
    INSERT INTO fanline.held (consumer, gate, rank, event_id, event_type, vip, headers, body)
    SELECT of_consumer, ((SELECT by_value FROM gate_of) -> value)::bigint,
           -- An id that it is owed twice has its first number, or it might wait for itself.
           least(rank, CASE WHEN is_key THEN (
               SELECT min(seq) FILTER (WHERE CASE
                   WHEN key = given.value COLLATE "C" AND seq < rank
                    AND log.event_type = given.event_type COLLATE "C"
                   THEN coalesce(target = of_consumer, true) AND published_at >= (
                       SELECT since FROM fanline.subscriptions
                       WHERE consumer = of_consumer AND event_type = log.event_type) END)
               FROM fanline.event_log log WHERE event_id = given.event_id COLLATE "C") END),
           event_id, event_type, vip, headers, body
    FROM unnest(gate_values, ranks, ids, types, vips, header_sets, bodies)
         AS given (value, rank, event_id, event_type, vip, headers, body);
    IF NOT locks_first THEN
        PERFORM fanline.count_in(of_consumer, of_handler, is_key, first_reason, gate_values);
    END IF;
END
$$;

-- Takes the events of keys whose turn has come, at most `depth` of each. A key that is still held
-- is looked at again when its blocker is finished, and now and then in case nobody says so.
CREATE OR REPLACE FUNCTION fanline.take_by_key(
    of_consumer text, of_handler text, worker text, room integer, bytes bigint, depth integer,
    is_ordered boolean
) RETURNS SETOF fanline.held LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    gate_ids bigint[] := ARRAY(
        SELECT id FROM fanline.gates
        WHERE consumer = of_consumer AND handler = of_handler AND for_key AND open_at <= now()
        ORDER BY open_at LIMIT room FOR UPDATE SKIP LOCKED);
    -- Read before the search, so that a rewind which begins meanwhile outdates what it finds.
    searched_in integer := (SELECT generation FROM fanline.consumers WHERE name = of_consumer);
BEGIN
    IF gate_ids = '{}' THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH line AS MATERIALIZED (
        SELECT gates.id AS gate, gates.value AS key, front.* FROM fanline.gates LEFT JOIN LATERAL (
            SELECT ctid AS place, rank, octet_length(body) AS size FROM fanline.held
            WHERE gate = gates.id AND taken_by IS NULL
            ORDER BY rank, id LIMIT least(depth, room / cardinality(gate_ids))) front ON true
        WHERE gates.id = ANY (gate_ids)
    ), blocked AS MATERIALIZED (
        SELECT jsonb_object_agg(held_key, jsonb_build_array(blocker_seq, blocker)) AS by_key
        FROM (SELECT array_agg(key) AS keys, array_agg(high) AS highs
              FROM (SELECT key, max(rank) AS high FROM line GROUP BY key) ends WHERE is_ordered) asked,
             fanline.blockers(of_consumer, keys, highs, ARRAY(SELECT rank FROM line WHERE rank IS NOT NULL))
    ), judged AS MATERIALIZED (
        SELECT gate, place, NOT is_behind AND sum(size) FILTER (WHERE NOT is_behind)
                   OVER (ROWS UNBOUNDED PRECEDING) - size < bytes AS goes, blocker, blocker_seq, rank
        FROM (SELECT line.*, by_key -> key ->> 1 AS blocker, (by_key -> key ->> 0)::bigint AS blocker_seq,
                     (rank > (by_key -> key ->> 0)::bigint) IS TRUE AS is_behind
              FROM line, blocked ORDER BY gate, rank) lined_up
    ), visited AS (
        UPDATE fanline.gates
        SET events = CASE WHEN is_empty THEN 0 ELSE events - gone END, blocker = seen.blocker,
            blocker_seq = seen.blocker_seq,
            reason = CASE WHEN seen.blocker IS NOT NULL OR gone > 0 THEN 'key' END,
            since = CASE WHEN gone = 0 AND gates.blocker = seen.blocker THEN since ELSE now() END,
            open_at = CASE
                WHEN events = gone OR is_empty THEN NULL
                -- Only the taker's room has kept these back.
                WHEN gone = 0 AND seen.blocker IS NULL THEN now()
                WHEN gone > 0 AND NOT is_ordered THEN now()
                -- The longer one blocker has lasted, the rarer the looks that nobody has asked for.
                WHEN gone = 0 AND gates.blocker = seen.blocker
                THEN now() + least(greatest((now() - since) / 2, '1 second'), '1 minute')
                ELSE now() + '1 second' END
        FROM (SELECT gate, count(*) FILTER (WHERE goes) AS gone, min(blocker) AS blocker,
                     count(place) = 0 AS is_empty,
                     CASE WHEN min(blocker_seq) < min(rank) THEN min(blocker_seq) END AS blocker_seq
              FROM judged GROUP BY gate) seen
        WHERE gates.id = seen.gate
    )
    UPDATE fanline.held SET taken_by = worker
    WHERE ctid = ANY (ARRAY(SELECT place FROM judged WHERE goes)) RETURNING *;
    -- Or a long history would be searched again for each event behind a dead one.
    PERFORM fanline.advance_places(of_consumer, array_agg(value), array_agg(searched_in), array_agg(blocker_seq - 1))
    FROM fanline.gates WHERE id = ANY (gate_ids) AND blocker_seq IS NOT NULL HAVING count(*) > 0;
END
$$;

-- Takes events from the gates that have waited longest, an equal share from each, as far as their
-- limits allow. Under a rate each gets a slot in the near future, so that a worker which comes a
-- little late wastes none, and no credit for the past can add up to a burst. A taken row counts as
-- running; for a handler of batches, all of one worker's count as one.
CREATE OR REPLACE FUNCTION fanline.take_by_limit(
    of_consumer text, of_handler text, worker text, room integer, bytes bigint, in_batches boolean,
    override_types text[], own_spacing interval, own_most integer
) RETURNS TABLE (taken fanline.held, of_value text, slot timestamptz) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    horizon CONSTANT interval := '110 ms';
    gate_ids bigint[] := ARRAY(
        SELECT id FROM fanline.gates
        WHERE consumer = of_consumer AND handler = of_handler AND NOT for_key AND open_at <= now()
        ORDER BY open_at LIMIT CASE WHEN in_batches THEN 1 ELSE room END FOR UPDATE SKIP LOCKED);
    at fanline.gates;
    step interval;
    most integer;
    first_slot timestamptz;
    share bigint := room / nullif(cardinality(gate_ids), 0);
    slots bigint;
    free bigint;
    gone bigint;
BEGIN
    FOR at IN SELECT * FROM fanline.gates WHERE id = ANY (gate_ids) ORDER BY open_at LOOP
        EXIT WHEN bytes <= 0;
        SELECT nullif(coalesce(max(spacing) FILTER (WHERE value <> ''), max(spacing), own_spacing), '0'),
               coalesce(min(max_running) FILTER (WHERE value <> ''), min(max_running), own_most)
        INTO step, most FROM fanline.limit_overrides
        WHERE consumer = of_consumer AND handler = ANY (override_types COLLATE "C")
          AND value IN ('', at.value);
        first_slot := greatest(clock_timestamp(), at.last_slot + step);
        slots := greatest(floor(extract(epoch FROM clock_timestamp() + horizon - first_slot)
                                / extract(epoch FROM step)) + 1, CASE WHEN step IS NOT NULL THEN 0 END);
        free := NULL;
        IF most IS NOT NULL THEN
            SELECT greatest(most - CASE WHEN in_batches THEN count(DISTINCT taken_by) ELSE count(*) END, 0)
            INTO free FROM fanline.held WHERE gate = at.id AND taken_by IS NOT NULL;
            free := CASE WHEN free = 0 OR NOT in_batches THEN free END;
        END IF;
        gone := 0;
        FOR taken IN
            SELECT * FROM fanline.held WHERE gate = at.id AND taken_by IS NULL ORDER BY rank, id
            LIMIT CASE WHEN at.paused_until > now() THEN 0 ELSE least(share, slots, free) END
        LOOP
            UPDATE fanline.held SET taken_by = worker
            WHERE consumer = of_consumer AND event_id = taken.event_id AND id = taken.id;
            of_value := at.value;
            slot := first_slot + gone * step;
            RETURN NEXT;
            gone := gone + 1;
            bytes := bytes - octet_length(taken.body);
            EXIT WHEN bytes <= 0;
        END LOOP;
        IF gone = 0 AND NOT EXISTS (SELECT FROM fanline.held WHERE gate = at.id AND taken_by IS NULL) THEN
            UPDATE fanline.gates SET events = 0 WHERE id = at.id;  -- Somebody has deleted its rows.
        END IF;
        UPDATE fanline.gates
        SET events = events - gone, spacing = step,
            last_slot = CASE WHEN gone > 0 THEN coalesce(slot, now()) ELSE last_slot END,
            reason = CASE
                WHEN paused_until > now() THEN 'retry_after' WHEN gone = free THEN 'max_running'
                WHEN gone = slots OR step IS NOT NULL AND last_slot > now() - interval '250 ms'
                THEN 'rate' END,
            open_at = CASE WHEN events > gone THEN greatest(
                clock_timestamp(), paused_until,
                -- A taken event waits for its slot in a worker, so only a quick rate books far ahead.
                first_slot + gone * step - CASE WHEN step < '20 ms' THEN interval '80 ms' ELSE '30 ms' END,
                CASE WHEN gone = free THEN now() + '1 second' END) END
        WHERE id = at.id;
    END LOOP;
END
$$;

-- Removes the rows that the worker has settled, and returns the others to their line.
CREATE OR REPLACE FUNCTION fanline.let_go(
    worker text, gate_ids bigint[], ids bigint[], settled boolean[], has_died boolean
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET enable_hashjoin = off SET enable_mergejoin = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM FROM fanline.gates WHERE id = ANY (gate_ids) ORDER BY for_key, value, handler FOR UPDATE;
    WITH own AS MATERIALIZED (
        SELECT given.gate, place, is_settled
        FROM unnest(gate_ids, ids, settled) AS given (gate, id, is_settled), LATERAL (
            SELECT ctid AS place FROM fanline.held
            WHERE gate = given.gate AND id = given.id AND taken_by = worker OFFSET 0) found
    ), removed AS (
        DELETE FROM fanline.held WHERE ctid = ANY (ARRAY(SELECT place FROM own WHERE is_settled))
    ), returned AS (
        UPDATE fanline.held SET taken_by = NULL, redelivered = redelivered OR has_died
        WHERE ctid = ANY (ARRAY(SELECT place FROM own WHERE NOT is_settled))
    )
    UPDATE fanline.gates SET events = events + back, open_at = least(open_at, now())
    FROM (SELECT gate, count(*) FILTER (WHERE NOT is_settled) AS back FROM own GROUP BY gate) left_by
    WHERE id = left_by.gate AND (back > 0 OR events > 0 AND (for_key OR reason = 'max_running'));
    DELETE FROM fanline.gates WHERE id = ANY (gate_ids) AND for_key AND events = 0 AND NOT EXISTS (
        SELECT FROM fanline.held WHERE gate = gates.id AND taken_by IS NOT NULL OFFSET 0);
END
$$;

-- Removes events for an operator. A key's gate is looked at again, or goes with its last event.
CREATE OR REPLACE FUNCTION fanline.remove_held(of_consumer text, ids text[], taken_too boolean)
RETURNS SETOF fanline.held LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    gate_ids bigint[] := ARRAY(
        SELECT id FROM fanline.gates WHERE id = ANY (ARRAY(
            SELECT gate FROM fanline.held WHERE consumer = of_consumer AND event_id = ANY (ids COLLATE "C")))
        ORDER BY for_key, value, handler FOR UPDATE);
BEGIN
    RETURN QUERY
    WITH removed AS (
        DELETE FROM fanline.held WHERE consumer = of_consumer AND event_id = ANY (ids COLLATE "C")
        AND (gate = ANY (gate_ids) AND (taken_too OR taken_by IS NULL)) IS TRUE RETURNING *
    ), counted AS (
        UPDATE fanline.gates
        SET events = events - gone, open_at = CASE WHEN events > gone THEN least(open_at, now()) END
        FROM (SELECT gate, count(*) FILTER (WHERE taken_by IS NULL) AS gone FROM removed GROUP BY gate) its
        WHERE id = its.gate
    )
    SELECT * FROM removed;
    DELETE FROM fanline.gates WHERE id = ANY (gate_ids) AND for_key AND events = 0 AND NOT EXISTS (
        SELECT FROM fanline.held WHERE gate = gates.id AND taken_by IS NOT NULL OFFSET 0);
END
$$;

-- Has the keys of a JSON array looked at again, and returns their gates' handlers.
CREATE OR REPLACE FUNCTION fanline.open_keys(of_consumer text, key_list text) RETURNS SETOF text
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    of_keys text[];
BEGIN
    IF NOT EXISTS (SELECT FROM fanline.gates WHERE consumer = of_consumer AND for_key) THEN
        RETURN;
    END IF;
    of_keys := ARRAY(SELECT json_array_elements_text(key_list::json));
    -- Mostly there are far fewer gates than keys.
    SELECT CASE WHEN count(*) > cardinality(of_keys) / 4 THEN of_keys
                ELSE array_agg(value) FILTER (WHERE value IN (SELECT unnest(of_keys))) END
    INTO of_keys FROM (
        SELECT value FROM fanline.gates WHERE consumer = of_consumer AND for_key
        LIMIT cardinality(of_keys) / 4 + 1) few;
    RETURN QUERY
    WITH opened AS (
        UPDATE fanline.gates SET open_at = least(open_at, now()) WHERE events > 0 AND id = ANY (ARRAY(
            SELECT id FROM fanline.gates
            WHERE consumer = of_consumer AND for_key AND value = ANY (of_keys COLLATE "C")
            ORDER BY value, handler FOR UPDATE))
        RETURNING handler
    )
    SELECT DISTINCT handler::text FROM opened;
END
$$;

-- For each handler that has gates with events, and each kind of gate: the seconds until the first
-- opens, and whether the consumer still subscribes to the type that names the handler.
CREATE OR REPLACE FUNCTION fanline.next_gates(of_consumer text) RETURNS json LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (
        WITH RECURSIVE kinds AS (
            SELECT ''::text COLLATE "C" AS handler, false AS for_key, NULL::timestamptz AS open_at
            UNION ALL
            SELECT next.* FROM kinds, LATERAL (
                SELECT handler, for_key, open_at FROM fanline.gates
                WHERE consumer = of_consumer AND open_at IS NOT NULL
                  AND (handler, for_key) > (kinds.handler, kinds.for_key)
                ORDER BY handler, for_key, open_at LIMIT 1) next
        )
        SELECT coalesce(json_agg(json_build_array(
            handler, for_key, extract(epoch FROM open_at - clock_timestamp()),
            EXISTS (SELECT FROM fanline.subscriptions
                    WHERE consumer = of_consumer AND event_type = handler))), '[]')
        FROM kinds WHERE open_at IS NOT NULL);
END
$$;

CREATE OR REPLACE FUNCTION fanline.has_taken(of_consumer text) RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanline.held WHERE taken_by IS NOT NULL AND (consumer = of_consumer) IS TRUE);
END
$$;
