-- Events that a consumer gave up on, and outbox rows that the relay cannot send.

CREATE TABLE fanline.dead_letters (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null if it names none, such as an unsendable row that was meant for every consumer.
    consumer      text COLLATE "C",
    -- Null if the body is no envelope.
    event_id      text COLLATE "C",
    event_type    text COLLATE "C",
    -- An open letter whose event has an inbox row is done, even before the archiver marks it so.
    state         text NOT NULL DEFAULT 'open'
                  CHECK (state IN ('open', 'replayed', 'discarded', 'done')),
    vip           boolean NOT NULL DEFAULT false,
    reason        text NOT NULL,
    error_type    text COLLATE "C" NOT NULL DEFAULT '',
    place         text COLLATE "C" NOT NULL DEFAULT '',
    group_id      text COLLATE "C" GENERATED ALWAYS AS (
                      left(md5(coalesce(consumer, '') || ' ' || error_type || ' ' || place), 10)
                  ) STORED,
    attempts      integer NOT NULL DEFAULT 0,
    -- By the clock of whoever gave up. `opened_at` is by the database's.
    dead_at       timestamptz NOT NULL DEFAULT now(),
    first_dead_at timestamptz NOT NULL DEFAULT now(),
    opened_at     timestamptz NOT NULL DEFAULT now(),
    resolved_at   timestamptz,
    replays       integer NOT NULL DEFAULT 0,
    -- The action that last sent it. The event carries this in the header `fanline-replay`.
    replay_id     bigint,
    action_ids    bigint[] NOT NULL DEFAULT '{}',
    -- Where `data` is in the body, from 1, so that a replay copies it byte for byte in SQL.
    data_from     integer,
    data_bytes    integer,
    occurred_at   timestamptz,
    -- Why the body cannot be replayed as it is.
    flaw          text,
    -- Tells a second copy of a message that has no event id.
    fingerprint   text COLLATE "C",
    error         text NOT NULL,
    traceback     text NOT NULL DEFAULT '',
    history       jsonb NOT NULL DEFAULT '[]',
    headers       jsonb NOT NULL DEFAULT '{}',
    properties    jsonb NOT NULL DEFAULT '{}',
    body          bytea NOT NULL,
    -- The body before its first edit.
    original_body bytea
);
CREATE UNIQUE INDEX dead_letters_by_event ON fanline.dead_letters (event_id, consumer)
    NULLS NOT DISTINCT WHERE event_id IS NOT NULL;
CREATE UNIQUE INDEX dead_letters_by_fingerprint ON fanline.dead_letters (fingerprint)
    WHERE fingerprint IS NOT NULL;
CREATE INDEX dead_letters_open ON fanline.dead_letters (id) WHERE state = 'open';
CREATE INDEX dead_letters_resolved ON fanline.dead_letters (resolved_at) WHERE state <> 'open';

-- Who did what and when: one row for each command, however many letters it touched.
CREATE TABLE fanline.dead_letter_actions (
    id        bigint PRIMARY KEY,
    action    text NOT NULL,
    actor     text NOT NULL,
    at        timestamptz NOT NULL DEFAULT now(),
    letters   bigint NOT NULL,
    selection text NOT NULL,
    note      text NOT NULL
);
CREATE SEQUENCE fanline.dead_letter_action_ids OWNED BY fanline.dead_letter_actions.id;

-- The relay's way in. It deletes the outbox row in the same transaction.
CREATE FUNCTION fanline.set_aside(unsendable fanline.outbox, error text) RETURNS void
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
    ON CONFLICT (event_id, consumer) WHERE event_id IS NOT NULL DO UPDATE
    SET reason = excluded.reason, error_type = excluded.error_type, error = excluded.error,
        place = '', traceback = '', history = '[]', attempts = 0,
        dead_at = now(), opened_at = now(), resolved_at = NULL, state = 'open'
    WHERE letter.state = 'replayed'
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
