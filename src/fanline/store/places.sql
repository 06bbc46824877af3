-- For each key, the first event below the given number that the consumer is owed and has not
-- finished, apart from the numbers `in_hand`. All lower numbers were committed earlier, so each is
-- in the outbox, the log or a dead letter, or else is done and has expired. A finished event stays
-- finished, so the answer needs no lock. A rewind makes the events that it has yet to send
-- unfinished. Any inbox row of an id finishes it, so a repeated id holds nothing up.
CREATE OR REPLACE FUNCTION fanline.blockers(
    of_consumer text, of_keys text[], below bigint[], in_hand bigint[]
) RETURNS TABLE (held_key text, blocker_seq bigint, blocker text) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (given.key) given.key, unfinished.seq, unfinished.event_id::text
    FROM unnest(of_keys, below) AS given (key, high), LATERAL (
        SELECT coalesce((
            SELECT seq FROM fanline.places WHERE consumer = of_consumer AND key = given.key
            AND generation = (SELECT generation FROM fanline.consumers WHERE name = of_consumer)
        ), 0) AS low OFFSET 0
    ) place, LATERAL (
        (SELECT seq, event_id FROM fanline.event_log log
         WHERE key = given.key AND seq > low AND seq < high AND CASE
             WHEN seq IN (SELECT unnest(in_hand)) OR target <> of_consumer THEN false
             WHEN NOT EXISTS (
                 SELECT FROM fanline.inbox
                 WHERE consumer = of_consumer AND event_id = log.event_id OFFSET 0
             ) AND EXISTS (
                 SELECT FROM fanline.subscriptions WHERE consumer = of_consumer
                 AND event_type = log.event_type AND (target IS NOT NULL OR published_at >= since)
                 OFFSET 0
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
) RETURNS void LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO fanline.places AS known (consumer, key, generation, seq)
    SELECT of_consumer, * FROM unnest(of_keys, generations, numbers) AS given (key, generation, seq)
    WHERE seq <= (SELECT fanline.last_key_number()) ORDER BY key COLLATE "C"
    ON CONFLICT (consumer, key) DO UPDATE
    SET generation = excluded.generation, seq = excluded.seq, moved_at = now()
    WHERE (excluded.generation, excluded.seq) > (known.generation, known.seq);
END
$$;

-- As its owner, so that the processes' role needs no right on the sequence.
CREATE OR REPLACE FUNCTION fanline.last_key_number() RETURNS bigint LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
    SELECT last_value FROM fanline.key_numbers
$$;
