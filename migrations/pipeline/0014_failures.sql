-- Failures as rows, held events, and the workers' reports.

-- Each failure of an event. Parks in a row, and copies of one attempt, are folded into one row.
CREATE TABLE fanline.attempts (
    consumer    text COLLATE "C" NOT NULL,
    event_id    text COLLATE "C" NOT NULL,
    -- The replay that sent it, or 0. Attempts count from 1 again in each.
    replay_id   bigint NOT NULL DEFAULT 0,
    attempt     integer NOT NULL,
    outcome     text NOT NULL CHECK (outcome IN ('retried', 'parked', 'dead', 'lost')),
    times       integer NOT NULL DEFAULT 1,
    first_at    timestamptz NOT NULL DEFAULT now(),
    last_at     timestamptz NOT NULL DEFAULT now(),
    next_try_at timestamptz,
    error       text NOT NULL,
    PRIMARY KEY (consumer, event_id, replay_id, attempt, outcome)
) WITH (fillfactor = 80);

-- Events that left their place in a lane, and when each is due back there or among the dead
-- letters. A success leaves the row alone: the accounting removes it.
CREATE TABLE fanline.expected (
    consumer text COLLATE "C" NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    vip      boolean NOT NULL,
    due_at   timestamptz NOT NULL,
    -- Its `fanline-journey` header, so that a resend goes on with the same attempt.
    journey  text,
    PRIMARY KEY (consumer, event_id)
);
CREATE INDEX expected_by_time ON fanline.expected (consumer, due_at);

-- Messages that were acknowledged to keep a lane moving. A worker with room publishes them again.
CREATE TABLE fanline.held (
    id         bigint GENERATED ALWAYS AS IDENTITY,
    held_at    timestamptz NOT NULL DEFAULT now(),
    vip        boolean NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    event_type text COLLATE "C" NOT NULL,
    event_id   text COLLATE "C" NOT NULL,
    headers    json NOT NULL,
    body       bytea NOT NULL,
    PRIMARY KEY (consumer, event_type, vip, id),
    UNIQUE (consumer, event_id, event_type)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);

-- Each lane's log rows up to this key are done, dead, held, in `expected`, or were sent again.
CREATE TABLE fanline.watermarks (
    consumer     text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    vip          boolean NOT NULL,
    published_at timestamptz NOT NULL DEFAULT '-infinity',
    id           bigint NOT NULL DEFAULT 0,
    -- What the latest expiry found: no message that entered the lane before then is still in it.
    passed_at    timestamptz,
    PRIMARY KEY (consumer, vip)
) WITH (fillfactor = 50);

ALTER TABLE fanline.consumers
    -- Setting it asks each worker what it holds.
    ADD roll_call_at timestamptz,
    -- When a worker last stopped consuming, which put what it held back at the head of the lanes.
    ADD gave_back_at timestamptz;

ALTER TABLE fanline.workers
    -- The `roll_call_at` that `answer` is for. The answer is a list of `LaneReport`.
    ADD answered_call timestamptz,
    ADD answer json;

-- Null in rows that release 1 wrote.
ALTER TABLE fanline.inbox ADD event_type text COLLATE "C";
