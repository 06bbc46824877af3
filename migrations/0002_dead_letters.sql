-- Events that a consumer gave up on, and outbox rows that the relay cannot send.

CREATE TABLE fanline.dead_letters (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null for an unsendable row that was meant for every consumer.
    consumer   text COLLATE "C",
    -- Null if the body is no envelope.
    event_id   text COLLATE "C",
    event_type text COLLATE "C",
    vip        boolean NOT NULL DEFAULT false,
    body       bytea NOT NULL,
    headers    jsonb NOT NULL DEFAULT '{}',
    reason     text NOT NULL,
    error_type text NOT NULL DEFAULT '',
    error      text NOT NULL,
    attempts   integer NOT NULL DEFAULT 0,
    dead_at    timestamptz NOT NULL DEFAULT now(),
    state      text NOT NULL DEFAULT 'open'
);
CREATE UNIQUE INDEX dead_letters_by_event ON fanline.dead_letters (event_id, consumer)
    NULLS NOT DISTINCT WHERE event_id IS NOT NULL;

-- The relay's way in. It deletes the outbox row in the same transaction.
CREATE FUNCTION fanline.set_aside(unsendable fanline.outbox, error text) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO fanline.dead_letters (consumer, event_id, event_type, vip, body, reason, error)
    VALUES (
        left(unsendable.target, 255), unsendable.event_id, unsendable.event_type, unsendable.vip,
        convert_to(json_build_object(
            'event_id', unsendable.event_id, 'event_type', unsendable.event_type,
            'occurred_at', unsendable.occurred_at, 'data', unsendable.payload
        )::text, 'UTF8'),
        'unsendable', error
    )
    ON CONFLICT (event_id, consumer) WHERE event_id IS NOT NULL DO UPDATE
    SET body = excluded.body, reason = excluded.reason, error = excluded.error,
        dead_at = excluded.dead_at, state = 'open'
$$;

-- What was published for a consumer and is neither done, dead nor back in the outbox.
-- An event that was published several times has several rows.
CREATE FUNCTION fanline.outstanding(of_consumer text) RETURNS SETOF fanline.event_log
LANGUAGE sql STABLE AS $$
    SELECT log.*
    FROM fanline.event_log log
    JOIN fanline.subscriptions wanted
      ON wanted.consumer = of_consumer AND wanted.event_type = log.event_type
    WHERE (log.target = of_consumer OR log.target IS NULL AND log.published_at >= wanted.since)
      AND NOT EXISTS (
          SELECT FROM fanline.inbox WHERE consumer = of_consumer AND event_id = log.event_id)
      AND NOT EXISTS (
          SELECT FROM fanline.dead_letters
          WHERE consumer = of_consumer AND event_id = log.event_id AND state = 'open')
      AND NOT EXISTS (
          SELECT FROM fanline.outbox
          WHERE coalesce(target, of_consumer) = of_consumer AND event_id = log.event_id)
$$;
