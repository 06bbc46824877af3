-- For each key, the first event below the given number that the consumer is owed and has not
-- finished, apart from the numbers `in_hand`. All lower numbers were committed earlier, so each is
-- in the outbox, the log or a dead letter, or else is done and has expired. A finished event stays
-- finished, so the answer needs no lock. A rewind makes the events that it has yet to send
-- unfinished. Any inbox row of an id finishes it, so a repeated id holds nothing up. A search
-- that takes long stops at a finished event, from which the next one goes on.
CREATE OR REPLACE FUNCTION fanline.blockers(
    of_consumer text, of_keys text[], below bigint[], in_hand bigint[]
) RETURNS TABLE (held_key text, blocker_seq bigint, blocker text) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET enable_memoize = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    stop_at timestamptz := clock_timestamp() + '2 seconds';
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (given.key) given.key, unfinished.seq, unfinished.event_id::text
    FROM (
        SELECT asked.key, high, coalesce(seq, 0) AS low
        FROM unnest(of_keys, below) AS asked (key, high) LEFT JOIN LATERAL (
            SELECT seq FROM fanline.places WHERE consumer = of_consumer AND key = asked.key
            AND generation = (SELECT generation FROM fanline.consumers WHERE name = of_consumer)
            LIMIT 1) place ON true
        WHERE coalesce(seq, 0) < high - 1 OFFSET 0
    ) given, LATERAL (
        (SELECT seq, event_id FROM fanline.event_log log
         WHERE key = given.key AND seq > low AND seq < high AND CASE
             WHEN seq IN (SELECT unnest(in_hand)) THEN false
             WHEN clock_timestamp() > stop_at THEN true
             WHEN target <> of_consumer THEN false
             WHEN NOT EXISTS (
                 SELECT FROM fanline.inbox
                 WHERE consumer = of_consumer AND event_id = log.event_id OFFSET 0
             ) AND EXISTS (
                 SELECT FROM fanline.subscriptions WHERE consumer = of_consumer
                 AND event_type = log.event_type AND published_at >= since OFFSET 0
             ) OR (SELECT count(*) > 0 FROM fanline.rewinds WHERE consumer = of_consumer)
                  AND fanline.awaits_rewind(of_consumer, log)
             THEN NOT EXISTS (
                 SELECT FROM fanline.withdrawn WHERE consumer = of_consumer
                 AND event_id = log.event_id AND event_type = log.event_type OFFSET 0)
         END ORDER BY seq LIMIT 1)
        UNION ALL
        (SELECT seq, event_id FROM fanline.outbox unsent
         WHERE key = given.key AND seq > low AND seq < high AND seq NOT IN (SELECT unnest(in_hand))
           AND coalesce(target, of_consumer) = of_consumer
           AND fanline.is_undone(of_consumer, event_type, event_id)
         ORDER BY seq LIMIT 1)
        UNION ALL
        (SELECT seq, event_id FROM fanline.dead_letters letter
         WHERE key = given.key AND seq > low AND seq < high AND seq NOT IN (SELECT unnest(in_hand))
           AND state = 'open' AND coalesce(consumer, of_consumer) = of_consumer
           AND fanline.is_undone(of_consumer, event_type, event_id)
         ORDER BY seq LIMIT 1)
    ) unfinished
    ORDER BY given.key, unfinished.seq;
END
$$;

CREATE OR REPLACE FUNCTION fanline.is_undone(of_consumer text, of_type text, id text)
RETURNS boolean LANGUAGE plpgsql STABLE COST 1000 AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanline.subscriptions
                   WHERE consumer = of_consumer AND event_type = of_type COLLATE "C")
       AND NOT EXISTS (SELECT FROM fanline.inbox
                       WHERE consumer = of_consumer AND event_id = id COLLATE "C");
END
$$;

-- `request` is [since, until, types, reprocess], where no types stand for all.
CREATE OR REPLACE FUNCTION fanline.awaits_rewind(of_consumer text, log fanline.event_log)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM fanline.rewinds JOIN fanline.subscriptions USING (consumer)
        WHERE consumer = of_consumer AND event_type = log.event_type
          AND (log.published_at, log.id) > (after_at, after_id) AND log.published_at <= until
          AND (request::jsonb -> 2 = '[]' OR request::jsonb -> 2 ? event_type)
          AND NOT EXISTS (
              SELECT FROM fanline.inbox WHERE consumer = of_consumer AND event_id = log.event_id
              AND (discarded OR request::jsonb -> 3 = 'false' OR done_at >= started_at) OFFSET 0));
END
$$;

-- Any publisher can put any number into an envelope, so one that was never drawn moves nothing.
CREATE OR REPLACE FUNCTION fanline.advance_places(
    of_consumer text, of_keys text[], generations integer[], numbers bigint[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET enable_memoize = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    -- One at a time for each consumer, which costs less than locking the rows in order.
    PERFORM pg_advisory_xact_lock(hashtext('fanline.places'), hashtext(of_consumer));
    WITH given AS MATERIALIZED (
        SELECT wanted.*, known.place
        FROM unnest(of_keys, generations, numbers) AS wanted (key, generation, seq) LEFT JOIN LATERAL (
            SELECT ctid AS place, generation, seq FROM fanline.places
            WHERE consumer = of_consumer AND key = wanted.key LIMIT 1) known ON true
        WHERE wanted.seq <= (SELECT last_value FROM fanline.key_numbers)
          AND ((wanted.generation, wanted.seq) <= (known.generation, known.seq)) IS NOT TRUE
    ), moved AS (
        UPDATE fanline.places SET generation = given.generation, seq = given.seq, moved_at = now()
        FROM given WHERE places.ctid = given.place
    )
    INSERT INTO fanline.places (consumer, key, generation, seq)
    SELECT of_consumer, key, generation, seq FROM given WHERE place IS NULL;
END
$$;

CREATE OR REPLACE FUNCTION fanline.share_finished(
    of_consumer text, by_worker text, of_generation integer, list text
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    added bigint;
BEGIN
    INSERT INTO fanline.finished_numbers (consumer, worker, generation, numbers)
    VALUES (of_consumer, by_worker, of_generation, list) RETURNING id INTO added;
    DELETE FROM fanline.finished_numbers WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM fanline.finished_numbers WHERE consumer = of_consumer AND id < added - 200
        ORDER BY id DESC LIMIT 5 FOR UPDATE SKIP LOCKED));
END
$$;

-- As JSON: the generation, the last row's id, and the other workers' lists after that id.
CREATE OR REPLACE FUNCTION fanline.read_finished(of_consumer text, reader text, after bigint)
RETURNS text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT format('[%s,%s,[%s]]', own.generation, coalesce(max(id), after), string_agg(numbers, ','))
        FROM fanline.consumers own LEFT JOIN fanline.finished_numbers shared
          ON consumer = name AND id > after AND worker <> reader AND shared.generation = own.generation
        WHERE name = of_consumer GROUP BY own.generation);
END
$$;
