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
