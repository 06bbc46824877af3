-- The relay's way in. It deletes the outbox row in the same transaction.
CREATE OR REPLACE FUNCTION fanline.set_aside(unsendable fanline.outbox, error text) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO fanline.dead_letters AS letter (
        consumer, event_id, event_type, vip, occurred_at, headers, reason, error_type, error,
        key, seq, body, data_from, data_bytes, flaw)
    SELECT left(unsendable.target, 255), unsendable.event_id, unsendable.event_type, unsendable.vip,
           unsendable.occurred_at, coalesce(unsendable.headers, '{}'),
           'unsendable', 'Unsendable', error, unsendable.key, unsendable.seq,
           head || data || '}'::bytea, length(head) + 1, length(data),
           CASE WHEN length(data) > 33554432
                THEN 'The payload is above the limit of 33554432 bytes.' END
    FROM convert_to(unsendable.payload::text, 'UTF8') AS data,
         convert_to(format(
             '{"event_id":%s,"event_type":%s,"occurred_at":"%sZ","data":',
             to_json(unsendable.event_id), to_json(unsendable.event_type),
             to_char(unsendable.occurred_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')
         ), 'UTF8') AS head
    ON CONFLICT (event_id, consumer, event_type) WHERE event_id IS NOT NULL DO UPDATE
    SET reason = excluded.reason, error_type = excluded.error_type, error = excluded.error,
        place = '', traceback = '', history = '[]', attempts = 0, former_event_id = NULL,
        dead_at = now(), opened_at = now(), resolved_at = NULL, state = 'open'
    WHERE letter.state = 'replayed'
$$;

CREATE OR REPLACE FUNCTION fanline.stamp_dead_letter() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Release 1's archiver lets any inbox row of the id close a letter. It stops here, and its
    -- messages stay in the queue. A person's discard differs in that it adds an action.
    IF NEW.state IN ('done', 'discarded') AND NEW.action_ids = coalesce(OLD.action_ids, '{}') THEN
        PERFORM FROM fanline.inbox
        WHERE consumer = NEW.consumer AND event_id = NEW.event_id AND event_type <> NEW.event_type;
        IF FOUND THEN
            RAISE 'This archiver is older than the database. Stop it, and start the new one.';
        END IF;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(hashtext('fanline'), hashtext('letter stamps'));
    NEW.changed_at := clock_timestamp();
    RETURN NEW;
END
$$;
CREATE OR REPLACE TRIGGER stamped BEFORE INSERT OR UPDATE OF state ON fanline.dead_letters
    FOR EACH ROW EXECUTE FUNCTION fanline.stamp_dead_letter();
CREATE OR REPLACE TRIGGER stamped_when_renamed BEFORE UPDATE OF event_id, event_type
ON fanline.dead_letters
    FOR EACH ROW
    WHEN ((OLD.event_id, OLD.event_type) IS DISTINCT FROM (NEW.event_id, NEW.event_type))
    EXECUTE FUNCTION fanline.stamp_dead_letter();

-- A time up to which every stamp is committed, and after which all later ones lie. It waits for
-- the transactions that have stamped. Call it outside a transaction, since it holds up new ones.
CREATE OR REPLACE FUNCTION fanline.letters_settled_at() RETURNS timestamptz LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('letter stamps'));
    SELECT clock_timestamp();
$$;

-- Emits the notice that an `on_dead` handler runs on. A letter opens once for each death, however
-- many copies of its message arrive. The notice has no key, or it would wait behind its own cause.
CREATE OR REPLACE FUNCTION fanline.announce_death() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    notice_type text := 'fanline.dead.' || NEW.event_type;
    subscriber text;
    data json;
BEGIN
    FOR subscriber IN
        SELECT consumer FROM fanline.subscriptions
        WHERE event_type = notice_type AND coalesce(consumer = NEW.consumer, true)
    LOOP
        BEGIN
            data := CASE WHEN NEW.reason <> 'unsendable' OR NEW.error !~ '^No consumer could decode' THEN
                convert_from(substring(NEW.body FROM NEW.data_from FOR NEW.data_bytes), 'UTF8')::json END;
        EXCEPTION WHEN data_exception OR statement_too_complex THEN
            data := NULL;
        END;
        PERFORM fanline.emit_many(notice_type, ARRAY[json_build_object(
            'event_id', NEW.event_id, 'event_type', NEW.event_type, 'key', NEW.key, 'vip', NEW.vip,
            'occurred_at', coalesce(NEW.occurred_at, NEW.first_dead_at), 'attempts', NEW.attempts,
            'error', NEW.error_type || ': ' || NEW.error, 'headers', NEW.headers,
            -- The notice itself must stay under the limit for a payload.
            'data', CASE WHEN NEW.data_bytes < 33554432 - 262144 THEN data END
        )], target => subscriber, vip => true);
    END LOOP;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER announced AFTER INSERT ON fanline.dead_letters FOR EACH ROW
    WHEN (NEW.state = 'open' AND NEW.wire IS NULL) EXECUTE FUNCTION fanline.announce_death();
CREATE OR REPLACE TRIGGER announced_again AFTER UPDATE OF state ON fanline.dead_letters FOR EACH ROW
    WHEN (NEW.state = 'open' AND OLD.state <> 'open' AND NEW.wire IS NULL)
    EXECUTE FUNCTION fanline.announce_death();
