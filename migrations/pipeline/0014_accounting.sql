-- Failures as rows, accounting by event, a breaker for each handler, and the installation's identity.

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
    ADD gave_back_at timestamptz,
    ADD breaker_reset_at timestamptz,
    -- Until then all its handlers rest, and its breaker shows as open.
    ADD drill_until timestamptz,
    -- A follow-up's id names the consumer, unless its cause is older than this.
    ADD scoped_ids_since timestamptz DEFAULT now();
ALTER TABLE fanline.consumers ALTER scoped_ids_since DROP DEFAULT;

ALTER TABLE fanline.workers
    -- The `roll_call_at` that `answer` is for. The answer is a list of `LaneReport`.
    ADD answered_call timestamptz,
    ADD answer json,
    -- Only a worker of release 1 writes these two, by which `refuse_old_worker` knows it.
    ALTER successes DROP NOT NULL, ALTER outages DROP NOT NULL;

-- Null in rows that release 1 wrote.
ALTER TABLE fanline.inbox ADD event_type text COLLATE "C";

-- `state` is a `BreakerState`. Each worker merges it with its own, so a lost update mends itself.
CREATE TABLE fanline.breakers (
    consumer text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    -- The handler's first event type, which outlasts a new name for its function.
    handler  text COLLATE "C" NOT NULL,
    state    json NOT NULL,
    PRIMARY KEY (consumer, handler)
) WITH (fillfactor = 50);

-- Nothing else was in flight, so no other event can have killed the process.
ALTER TABLE fanline.crash_marks ADD alone boolean NOT NULL DEFAULT false;

-- The job that audited is gone. A worker ignores a queued tick of it, as it is not subscribed.
DELETE FROM fanline.outbox
WHERE vip AND target = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.subscriptions
WHERE consumer = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.dead_letters
WHERE consumer = 'housekeeping' AND event_type = 'fanline.job.housekeeping.audit';
DELETE FROM fanline.job_runs WHERE consumer = 'housekeeping' AND job = 'housekeeping.audit';
DELETE FROM fanline.jobs WHERE consumer = 'housekeeping' AND name = 'housekeeping.audit';

-- By this time the message was in its lanes. It is null in rows from before this migration: the
-- default comes second, so that the table is not rewritten.
ALTER TABLE fanline.event_log ADD confirmed_at timestamptz;
ALTER TABLE fanline.event_log ALTER confirmed_at SET DEFAULT clock_timestamp();

-- What was published of a type while it had no subscriber. The row goes when it gets one.
CREATE TABLE fanline.unsubscribed (
    event_type text COLLATE "C" PRIMARY KEY,
    events     bigint NOT NULL,
    -- The `published_at` of the first and the last.
    first_at   timestamptz NOT NULL,
    last_at    timestamptz NOT NULL
) WITH (fillfactor = 50);

-- Which installation this database is. It is empty until the database first meets a broker, so
-- copies of a migrated template each become an installation of their own.
CREATE TABLE fanline.installation (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id          uuid NOT NULL DEFAULT gen_random_uuid(),
    -- `database_identity()` when it last owned a broker.
    database    text NOT NULL,
    -- The broker is told each value once it is replaced, so a database that was rewound is behind it.
    stamp       bigint NOT NULL DEFAULT extract(epoch FROM now()),
    -- Nothing may use the broker until the take-over has finished.
    taking_over boolean NOT NULL DEFAULT false
);

-- Messages that a restored database found in the queues and has no record of. They are not dead
-- letters: the restored database may give their ids to new events, which a letter would stand in for.
CREATE TABLE fanline.orphans (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    set_aside_at timestamptz NOT NULL DEFAULT now(),
    queue        text COLLATE "C" NOT NULL,
    consumer     text COLLATE "C",
    -- Null if the body is no envelope.
    event_id     text COLLATE "C",
    event_type   text COLLATE "C",
    headers      jsonb NOT NULL,
    body         bytea NOT NULL
);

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

-- Their arguments have changed.
DROP FUNCTION IF EXISTS
    fanline.add_to_inbox(text, text),
    fanline.open_batch(text, text, text),
    fanline.claim_outbox(timestamptz, timestamptz, integer, integer),
    fanline.mend_job_runs(),
    fanline.queue_job_step(text, timestamptz);
