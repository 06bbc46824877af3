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

-- Begins a relay's pass, and claims each lane's due rows from its mark on. It returns the relay's
-- `Claim`, as JSON. SKIP LOCKED lets several relays share the table. Each lane has its
-- own limits, so neither starves, and its own targets to pass over, where '' stands for no target.
-- Scans are ruled out, or a plan made for an empty outbox would meet a burst. The lock is
-- `PUBLISHING_LOCK`, and the largest inline payload `MAX_INLINE_BYTES`.
CREATE OR REPLACE FUNCTION fanline.claim_outbox(
    vip_mark timestamptz, normal_mark timestamptz, lane_rows integer, lane_bytes integer,
    vip_skipped text[] DEFAULT '{}', normal_skipped text[] DEFAULT '{}'
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan SET timezone = UTC AS $$
DECLARE
    claimed text;
    types text[] COLLATE "C";
BEGIN
    -- The commit need not wait for the disk: if it is lost, the rows are back and are sent again.
    PERFORM set_config('synchronous_commit', 'off', true),
            set_config('idle_in_transaction_session_timeout', '45s', true),
            pg_advisory_xact_lock_shared(hashtext('fanline'), hashtext('publishing'));
    SELECT json_agg(json_build_array(
        place, id, event_id, event_type, occurred_at, available_at, target, vip, bytes,
        CASE WHEN bytes <= 1048576 THEN payload::text END,
        CASE WHEN headers IS NOT NULL THEN (
            SELECT json_object_agg(key, value) FROM jsonb_each_text(headers)
            WHERE value IS NOT NULL) END,
        target IS NULL OR (target, event_type) IN (SELECT * FROM fanline.active_subscriptions()),
        key, seq, previous
    )), array_agg(event_type) INTO claimed, types
    FROM (VALUES (true, vip_mark, vip_skipped), (false, normal_mark, normal_skipped))
        AS lane (is_vip, mark, skipped),
    LATERAL (
        SELECT *, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before
        FROM (
            SELECT ctid AS place, * FROM fanline.outbox
            WHERE vip = lane.is_vip AND available_at BETWEEN lane.mark AND statement_timestamp()
              AND coalesce(target, '') <> ALL (lane.skipped)
              AND (timer IS NULL AND (key IS NULL OR seq IS NOT NULL)) IS TRUE
            ORDER BY available_at, id LIMIT lane_rows
            FOR UPDATE SKIP LOCKED
        ) locked
    ) due
    WHERE bytes_before < lane_bytes;
    RETURN coalesce('[' || claimed || ',' || fanline.routes_of(types) || ']', '[[], null]');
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

CREATE OR REPLACE FUNCTION fanline.has_due_rows(
    vip_mark timestamptz DEFAULT '-infinity', normal_mark timestamptz DEFAULT '-infinity'
) RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanline.outbox WHERE vip AND available_at BETWEEN vip_mark AND now())
        OR EXISTS (SELECT FROM fanline.outbox
                   WHERE NOT vip AND available_at BETWEEN normal_mark AND now());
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

-- Numbers the delayed events of a key that have fallen due. The caller has locked the key.
CREATE OR REPLACE FUNCTION fanline.number_due(of_key text) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    place tid;
    moment timestamptz := clock_timestamp();
BEGIN
    FOR place IN
        SELECT ctid FROM fanline.outbox WHERE key = of_key AND seq IS NULL AND available_at <= moment
        ORDER BY available_at, id FOR UPDATE SKIP LOCKED
    LOOP
        UPDATE fanline.outbox SET seq = nextval('fanline.key_numbers') WHERE ctid = place;
    END LOOP;
END
$$;

-- Has the timer's pending row make way for a new one, and returns when it was first set. A row
-- that has reached its `max_delay` fires here, or writers who take turns would keep the relay from it.
CREATE OR REPLACE FUNCTION fanline.replace_timer(of_name text) RETURNS timestamptz LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    set_at timestamptz;
BEGIN
    INSERT INTO fanline.timers AS known (name) VALUES (of_name)
    ON CONFLICT (name) DO UPDATE SET first_at = known.first_at RETURNING first_at INTO set_at;
    UPDATE fanline.outbox SET timer = NULL
    WHERE timer = of_name AND set_at + max_delay <= clock_timestamp();
    IF FOUND THEN
        UPDATE fanline.timers SET first_at = DEFAULT WHERE name = of_name RETURNING first_at INTO set_at;
    ELSE
        DELETE FROM fanline.outbox WHERE timer = of_name;
    END IF;
    RETURN set_at;
END
$$;

-- The number before the next one of a key that is locked, and whose row was not to be rewritten.
CREATE OR REPLACE FUNCTION fanline.previous_number(of_key text) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF (SELECT has_delayed FROM fanline.keys WHERE key = of_key) THEN
        PERFORM fanline.number_due(of_key);
        RETURN NULL;
    END IF;
    UPDATE fanline.keys SET latest = NULL WHERE key = of_key AND latest IS NOT NULL;
    RETURN (SELECT seq FROM fanline.outbox WHERE key = of_key AND seq IS NOT NULL
            ORDER BY seq DESC LIMIT 1);
END
$$;

-- Gives a new row its place in its key's order, and has it replace its timer's pending row. It
-- runs as its owner, since a writer may have no right but to insert into the outbox. A transaction
-- rewrites a key's row at most twice, as each further version would slow the next one down.
CREATE OR REPLACE FUNCTION fanline.place_event() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF octet_length(NEW.key) NOT BETWEEN 1 AND (CASE WHEN strpos(NEW.key, ' from ') > 0 THEN 555 ELSE 255 END)
       OR octet_length(NEW.timer) NOT BETWEEN 1 AND 255 THEN
        RAISE check_violation USING MESSAGE = 'A key, and a timer''s name, must be 1 to 255 bytes.',
            HINT = 'Use NULL for none, and a digest for a longer one.';
    END IF;
    IF NEW.timer IS NOT NULL OR NEW.seq IS NOT NULL OR NEW.available_at > clock_timestamp() THEN
        -- The key before the timer, as in a transaction that emits and then cancels.
        INSERT INTO fanline.keys AS known (key, has_delayed)
        SELECT NEW.key, true WHERE NEW.key IS NOT NULL AND NEW.seq IS NULL
        ON CONFLICT (key) DO UPDATE SET has_delayed = true WHERE NOT known.has_delayed;
        IF NEW.timer IS NOT NULL THEN
            NEW.available_at := least(NEW.available_at, fanline.replace_timer(NEW.timer) + NEW.max_delay);
        END IF;
        RETURN NEW;
    END IF;
    INSERT INTO fanline.keys AS known (key, latest) VALUES (NEW.key, nextval('fanline.key_numbers'))
    ON CONFLICT (key) DO UPDATE
    SET previous = known.latest, latest = nextval('fanline.key_numbers'), used_at = now(),
        used_by = excluded.used_by
    WHERE NOT known.has_delayed AND (known.used_at, known.used_by) <> (now(), excluded.used_by)
    RETURNING latest, previous INTO NEW.seq, NEW.previous;
    IF NOT FOUND THEN
        NEW.previous := fanline.previous_number(NEW.key);
        NEW.seq := nextval('fanline.key_numbers');
    END IF;
    RETURN NEW;
END
$$;
CREATE OR REPLACE TRIGGER placed BEFORE INSERT ON fanline.outbox FOR EACH ROW
    WHEN (NEW.key IS NOT NULL OR NEW.timer IS NOT NULL) EXECUTE FUNCTION fanline.place_event();

-- Runs at the commit, since from a NOTIFY on PostgreSQL commits one such transaction at a time. So
-- only two writers notify at once, and the relay looks again for those beside them.
CREATE OR REPLACE FUNCTION fanline.wake_relay() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A transaction that has notified cannot be prepared.
    IF (current_setting('max_prepared_transactions') = '0' OR current_query() !~* 'prepare\s+transaction')
       AND (pg_try_advisory_xact_lock(hashtext('fanline'), hashtext('first to wake'))
            OR pg_try_advisory_xact_lock(hashtext('fanline'), hashtext('second to wake'))) THEN
        NOTIFY fanline_outbox;
    END IF;
    RETURN NULL;
END
$$;
-- A transaction's first due row decides. The lock is a sleeping relay's, and a writer that gets it
-- keeps the relay awake until its commit.
DROP TRIGGER IF EXISTS wakes ON fanline.outbox;
CREATE CONSTRAINT TRIGGER wakes AFTER INSERT ON fanline.outbox INITIALLY DEFERRED FOR EACH ROW
    WHEN (CASE WHEN current_setting('fanline.has_emitted', true) = 'on'
                    OR NEW.available_at > clock_timestamp() THEN false
               ELSE set_config('fanline.has_emitted', 'on', true) = 'on'
                    AND NOT pg_try_advisory_xact_lock_shared(hashtext('fanline'), hashtext('asleep'))
          END)
    EXECUTE FUNCTION fanline.wake_relay();

-- Returns whether the timer's event was still pending. If so, it never runs.
CREATE OR REPLACE FUNCTION fanline.cancel(timer text) RETURNS boolean LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    IF NOT has_any_column_privilege(caller, 'fanline.outbox', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'To cancel a timer takes INSERT on fanline.outbox.';
    END IF;
    DELETE FROM fanline.timers WHERE name = cancel.timer;
    IF FOUND THEN
        DELETE FROM fanline.outbox WHERE outbox.timer = cancel.timer;
    END IF;
    RETURN FOUND;
END
$$;

-- Numbers delayed events and fires timers, and returns whether more may be due. It must be
-- committed before the claim: a number or a "too late" that was published cannot be rolled back.
-- It waits for no writer. One that has a key locked numbers that key's due events itself.
CREATE OR REPLACE FUNCTION fanline.fire_due(most integer) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    due_keys text[];
    fired text[];
BEGIN
    IF NOT EXISTS (
        SELECT FROM fanline.outbox
        WHERE (timer IS NOT NULL OR key IS NOT NULL AND seq IS NULL) AND available_at <= now()
        ORDER BY available_at OFFSET 0
    ) THEN
        RETURN false;
    END IF;
    due_keys := ARRAY(
        SELECT key FROM (
            SELECT key, seq FROM fanline.outbox
            WHERE (timer IS NOT NULL OR key IS NOT NULL AND seq IS NULL) AND available_at <= now()
            ORDER BY available_at OFFSET 0) due
        WHERE seq IS NULL AND EXISTS (
            SELECT FROM fanline.keys WHERE keys.key = due.key FOR UPDATE SKIP LOCKED)
        LIMIT most);
    PERFORM fanline.number_due(key) FROM unnest(due_keys) AS key;
    fired := ARRAY(
        SELECT timer FROM (
            SELECT timer, key, seq FROM fanline.outbox
            WHERE (timer IS NOT NULL OR key IS NOT NULL AND seq IS NULL) AND available_at <= now()
            ORDER BY available_at OFFSET 0) due
        WHERE (key IS NULL OR seq IS NOT NULL) AND EXISTS (
            SELECT FROM fanline.timers WHERE name = due.timer FOR UPDATE SKIP LOCKED)
        LIMIT most);
    -- Only now are they locked, and one may have been set anew meanwhile.
    fired := ARRAY(
        SELECT timer FROM fanline.outbox
        WHERE timer = ANY (fired) AND (available_at <= now()) IS TRUE
          AND (key IS NULL OR seq IS NOT NULL) FOR UPDATE SKIP LOCKED);
    UPDATE fanline.outbox SET timer = NULL WHERE timer = ANY (fired);
    DELETE FROM fanline.timers WHERE name = ANY (fired);
    RETURN most IN (cardinality(due_keys), cardinality(fired));
END
$$;
