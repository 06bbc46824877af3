-- A breaker for each handler, and what else the worker keeps: marks, types, follow-up ids.

-- `state` is a `BreakerState`. Each worker merges it with its own, so a lost update mends itself.
CREATE TABLE fanline.breakers (
    consumer text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    -- The handler's first event type, which outlasts a new name for its function.
    handler  text COLLATE "C" NOT NULL,
    state    json NOT NULL,
    PRIMARY KEY (consumer, handler)
) WITH (fillfactor = 50);

ALTER TABLE fanline.consumers
    ADD breaker_reset_at timestamptz,
    -- Until then all its handlers rest, and its breaker shows as open.
    ADD drill_until timestamptz,
    -- A follow-up's id names the consumer, unless its cause is older than this.
    ADD scoped_ids_since timestamptz DEFAULT now();
ALTER TABLE fanline.consumers ALTER scoped_ids_since DROP DEFAULT;

-- Nothing else was in flight, so no other event can have killed the process.
ALTER TABLE fanline.crash_marks ADD alone boolean NOT NULL DEFAULT false;

-- Only a worker of release 1 writes these two. It would answer no roll call and give follow-ups
-- other ids. It takes this error for an outage, so it finishes what it runs and takes no more.
ALTER TABLE fanline.workers ALTER successes DROP NOT NULL, ALTER outages DROP NOT NULL;
CREATE FUNCTION fanline.refuse_old_worker() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE cannot_connect_now USING MESSAGE =
        'the schema is newer than this worker, so stop it and start one of the new release';
END
$$;
CREATE TRIGGER refuse_old_worker BEFORE INSERT ON fanline.workers
    FOR EACH ROW WHEN (NEW.successes IS NOT NULL) EXECUTE FUNCTION fanline.refuse_old_worker();

-- By index, or a plan made for an empty table would scan a full one every second.
CREATE FUNCTION fanline.held_types(of_consumer text) RETURNS text[] LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT event_type FROM fanline.subscriptions wanted
        WHERE consumer = of_consumer AND EXISTS (
            SELECT FROM fanline.held
            WHERE consumer = of_consumer AND event_type = wanted.event_type OFFSET 0));
END
$$;

DROP FUNCTION fanline.open_batch, fanline.add_to_inbox;

-- Adds distinct ids, given as a JSON array, and returns those that were there already. They go in
-- sorted, so that two workers with copies of the same events cannot deadlock. `other_types` has,
-- by id, the types that are not `of_type`.
CREATE FUNCTION fanline.add_to_inbox(
    of_consumer text, id_list text, of_type text = NULL, other_types text = '{}'
) RETURNS SETOF text
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    types jsonb := other_types::jsonb;
    ids text[] COLLATE "C" := ARRAY(
        SELECT id FROM json_array_elements_text(id_list::json) id ORDER BY id COLLATE "C");
BEGIN
    -- Repeats are rare, and ON CONFLICT searches the index twice for every row.
    INSERT INTO fanline.inbox (consumer, event_id, event_type)
    SELECT of_consumer, id, coalesce(types ->> id, of_type) FROM (SELECT unnest(ids) AS id) given;
EXCEPTION WHEN unique_violation THEN
    RETURN QUERY
    WITH added AS (
        INSERT INTO fanline.inbox (consumer, event_id, event_type)
        SELECT of_consumer, id, coalesce(types ->> id, of_type) FROM unnest(ids) id
        ON CONFLICT DO NOTHING RETURNING event_id
    )
    SELECT unnest(ids) EXCEPT ALL SELECT event_id FROM added;
END
$$;

-- The first statement of a handler's transaction: `add_to_inbox`, and a guard. While the cursor is
-- open a COMMIT has to run it, and so fails; after a ROLLBACK it is gone. A handler thus cannot end
-- the transaction unnoticed. The timeout frees the locks of a frozen worker.
CREATE FUNCTION fanline.open_batch(
    of_consumer text, id_list text, idle_limit text, of_type text = NULL, other_types text = '{}'
) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    EXECUTE 'DECLARE fanline_guard CURSOR WITH HOLD FOR SELECT fanline.refuse_commit()';
    RETURN QUERY SELECT fanline.add_to_inbox(of_consumer, id_list, of_type, other_types);
END
$$;
