-- A worker of release 1 would send no reports, and give follow-ups other ids. It takes this error
-- for an outage, so it finishes what it runs and takes no more.
CREATE OR REPLACE FUNCTION fanline.refuse_old_worker() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE cannot_connect_now USING MESSAGE =
        'the schema is newer than this worker, so stop it and start one of the new release';
END
$$;
CREATE OR REPLACE TRIGGER refuse_old_worker BEFORE INSERT ON fanline.workers
    FOR EACH ROW WHEN (NEW.successes IS NOT NULL) EXECUTE FUNCTION fanline.refuse_old_worker();

-- Marks a worker as live, and adds its counts. It takes JSON, and returns a `ConsumerRow` as JSON,
-- since adapting each value would be most of an idle worker's CPU.
CREATE OR REPLACE FUNCTION fanline.beat(given json) RETURNS SETOF json LANGUAGE plpgsql AS $$
DECLARE
    of_name text COLLATE "C" := given ->> 'consumer';
BEGIN
    -- A lost heartbeat is not worth a flush to disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO fanline.workers
        (id, consumer, host, pid, version, handlers, delays_ms, in_flight, backend)
    SELECT id, of_name, host, pid, version, handlers::json, delays_ms, in_flight, pg_backend_pid()
    FROM json_to_record(given) AS worker (
        id text, host text, pid integer, version text, handlers text, delays_ms bigint[],
        in_flight integer)
    ON CONFLICT (id) DO UPDATE
    SET seen_at = now(), in_flight = excluded.in_flight, backend = excluded.backend;
    INSERT INTO fanline.outcome_counts AS total (consumer, outcome, count, calls, seconds)
    SELECT of_name, outcome, count::bigint, (n = 1)::int * (given ->> 'calls')::bigint,
           (n = 1)::int * (given ->> 'seconds')::float
    FROM json_each_text(given -> 'counts') WITH ORDINALITY AS counts (outcome, count, n) ORDER BY 2
    ON CONFLICT (consumer, outcome) DO UPDATE SET count = total.count + excluded.count,
        calls = total.calls + excluded.calls, seconds = total.seconds + excluded.seconds;
    RETURN QUERY SELECT json_build_array(
        retired_at IS NOT NULL,
        paused_at IS NOT NULL OR (greatest(shed_until, drill_until) > now()) IS TRUE,
        concat_ws(':', current_database(), extract(epoch FROM pg_postmaster_start_time()),
                  (SELECT oid FROM pg_database WHERE datname = current_database()),
                  pg_relation_filenode('fanline.inbox'), generation),
        coalesce(id_scope, name), scoped_ids_since, roll_call_at,
        fanline.next_gates(name)::text, fanline.has_taken(name),
        extract(epoch FROM clock_timestamp()),
        (SELECT coalesce(json_object_agg(handler, state), '{}')::text FROM fanline.breakers
         WHERE consumer = name),
        coalesce(extract(epoch FROM breaker_reset_at), 0),
        coalesce(extract(epoch FROM breaker_open_until), 0))
    FROM fanline.consumers WHERE name = of_name;
END
$$;
