-- Moves claimed outbox rows to the log, and counts those that nobody subscribes to.
-- It deletes them itself: a call of `delete_claimed` would read each row a second time.
-- A subscription that began after the pass did is not owed its events, so they are counted too.
CREATE OR REPLACE FUNCTION fanline.move_to_log(places tid[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    exported text[] := ARRAY(SELECT event_type FROM fanline.subscriber_types WHERE flowing);
    unwanted text[];
BEGIN
    IF exported <> '{}' THEN
        PERFORM fanline.note_unsent(places);
    END IF;
    WITH sent AS (DELETE FROM fanline.outbox WHERE ctid = ANY (places) RETURNING *),
    logged AS (
        INSERT INTO fanline.event_log
            (id, event_id, event_type, payload, bytes, occurred_at, target, vip, headers, key, seq)
        SELECT id, event_id, event_type, payload, bytes, occurred_at, target, vip, headers, key, seq
        FROM sent
    )
    SELECT ARRAY(
        SELECT event_type FROM sent
        WHERE target IS NULL AND event_type <> ALL (exported || ARRAY(
            SELECT event_type FROM fanline.subscriptions WHERE since <= now()))
    ) INTO unwanted;
    IF unwanted <> '{}' THEN
        PERFORM fanline.count_unsubscribed(unwanted);
    END IF;
END
$$;

-- A message can arrive before the relay has committed its move, so this looks in both tables.
CREATE OR REPLACE FUNCTION fanline.referenced_payload(row_id bigint, of_event text) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT payload FROM fanline.event_log
    WHERE id = row_id AND bytes > 1048576 AND event_id = of_event
    UNION ALL
    SELECT payload FROM fanline.outbox
    WHERE id = row_id AND bytes > 1048576 AND event_id = of_event
    LIMIT 1
$$;

-- The log's rows that a consumer is owed. The planner inlines this, and `outstanding` too.
CREATE OR REPLACE FUNCTION fanline.owed(of_consumer text) RETURNS SETOF fanline.event_log
LANGUAGE sql STABLE AS $$
    SELECT log.* FROM fanline.event_log log
    JOIN fanline.subscriptions wanted
      ON wanted.consumer = of_consumer AND wanted.event_type = log.event_type
    WHERE coalesce(log.target = of_consumer, log.published_at >= wanted.since)
$$;

-- What is owed and is neither done, dead, withdrawn nor back in the outbox.
-- An event that was published several times has several rows.
CREATE OR REPLACE FUNCTION fanline.outstanding(of_consumer text) RETURNS SETOF fanline.event_log
LANGUAGE sql STABLE AS $$
    SELECT * FROM fanline.owed(of_consumer) log
    WHERE NOT EXISTS (
          SELECT FROM fanline.inbox
          WHERE consumer = of_consumer AND event_id = log.event_id
            AND coalesce(event_type = log.event_type, true))
      AND NOT EXISTS (
          SELECT FROM fanline.dead_letters
          WHERE consumer = of_consumer AND event_id = log.event_id
            AND coalesce(event_type = log.event_type, true) AND state = 'open')
      AND NOT EXISTS (
          SELECT FROM fanline.withdrawn
          WHERE consumer = of_consumer AND event_id = log.event_id AND event_type = log.event_type)
      AND NOT EXISTS (
          SELECT FROM fanline.outbox
          WHERE coalesce(target, of_consumer) = of_consumer AND event_id = log.event_id
            AND event_type = log.event_type)
$$;
