-- A letter for each consumer, event id and type, and a stamp that tells which letters were counted.

ALTER TABLE fanline.dead_letters
    -- When it came, or last changed its state, id or type. Null in rows that release 1 wrote.
    ADD changed_at timestamptz,
    -- The id under which it last died, if an edit has given it another.
    ADD former_event_id text COLLATE "C";

DROP INDEX fanline.dead_letters_by_event;
CREATE UNIQUE INDEX dead_letters_by_event ON fanline.dead_letters (event_id, consumer, event_type)
    NULLS NOT DISTINCT WHERE event_id IS NOT NULL;

-- Events that a person took from a consumer, where the inbox cannot say so because it has one row
-- for an id: the letter got another id or type, or was discarded and shares its id. They are
-- accounted for, and a copy that dies makes no new letter.
CREATE TABLE fanline.withdrawn (
    withdrawn_at timestamptz NOT NULL DEFAULT now(),
    consumer     text COLLATE "C" NOT NULL,
    event_id     text COLLATE "C" NOT NULL,
    event_type   text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, event_id, event_type)
);
INSERT INTO fanline.withdrawn (consumer, event_id, event_type)
SELECT DISTINCT consumer, event_id, log.event_type
FROM fanline.dead_letters letter, LATERAL (
    SELECT event_type FROM fanline.event_log WHERE event_id = letter.event_id OFFSET 0) log
WHERE original_body IS NOT NULL AND consumer IS NOT NULL AND log.event_type <> letter.event_type;

CREATE FUNCTION fanline.stamp_dead_letter() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER stamped BEFORE INSERT OR UPDATE OF state ON fanline.dead_letters
    FOR EACH ROW EXECUTE FUNCTION fanline.stamp_dead_letter();
CREATE TRIGGER stamped_when_renamed BEFORE UPDATE OF event_id, event_type ON fanline.dead_letters
    FOR EACH ROW
    WHEN ((OLD.event_id, OLD.event_type) IS DISTINCT FROM (NEW.event_id, NEW.event_type))
    EXECUTE FUNCTION fanline.stamp_dead_letter();

-- A time up to which every stamp is committed, and after which all later ones lie. It waits for
-- the transactions that have stamped. Call it outside a transaction, since it holds up new ones.
CREATE FUNCTION fanline.letters_settled_at() RETURNS timestamptz LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('letter stamps'));
    SELECT clock_timestamp();
$$;

CREATE OR REPLACE FUNCTION fanline.set_aside(unsendable fanline.outbox, error text) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO fanline.dead_letters AS letter (
        consumer, event_id, event_type, vip, occurred_at, headers, reason, error_type, error,
        body, data_from, data_bytes, flaw)
    SELECT left(unsendable.target, 255), unsendable.event_id, unsendable.event_type, unsendable.vip,
           unsendable.occurred_at, coalesce(unsendable.headers, '{}'),
           'unsendable', 'Unsendable', error,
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

-- What was published for a consumer and is neither done, dead, withdrawn nor back in the outbox.
-- An event that was published several times has several rows.
CREATE OR REPLACE FUNCTION fanline.outstanding(of_consumer text) RETURNS SETOF fanline.event_log
LANGUAGE sql STABLE AS $$
    SELECT log.*
    FROM fanline.event_log log
    JOIN fanline.subscriptions wanted
      ON wanted.consumer = of_consumer AND wanted.event_type = log.event_type
    WHERE (log.target = of_consumer OR log.target IS NULL AND log.published_at >= wanted.since)
      AND NOT EXISTS (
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
