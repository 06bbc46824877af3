-- Keys and their order, timers, limits, and the events that are held for them.

-- A number is drawn while its key is locked, so a key's numbers rise in the order of the commits.
CREATE SEQUENCE fanline.key_numbers;

-- A writer holds its key's row locked until it commits.
CREATE TABLE fanline.keys (
    -- The key's latest number, if that is known, and the one before it.
    latest      bigint,
    previous    bigint DEFAULT 0,
    -- These two name the transaction that wrote the row.
    used_at     timestamptz NOT NULL DEFAULT now(),
    used_by     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- An event was not numbered at once, so each writer looks for one that has fallen due.
    has_delayed boolean NOT NULL DEFAULT false,
    key         text COLLATE "C" PRIMARY KEY
) WITH (fillfactor = 90);

-- A row for each pending timer. Whoever replaces, cancels or fires the timer locks it first.
CREATE TABLE fanline.timers (
    -- When it was set with no event pending. `max_delay` counts from here.
    first_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    name     text COLLATE "C" PRIMARY KEY
) WITH (autovacuum_vacuum_scale_factor = 0.02);

ALTER TABLE fanline.outbox
    ADD key text COLLATE "C",
    -- From `key_numbers`. A delayed event gets it when it falls due, and a copy keeps it.
    ADD seq bigint,
    -- The key's number before it: 0 for none, and null if unknown. It spares workers a search.
    ADD previous bigint,
    -- Null again once the timer has fired.
    ADD timer text COLLATE "C",
    ADD max_delay interval;
CREATE INDEX outbox_by_key ON fanline.outbox (key, seq, available_at) WHERE key IS NOT NULL;
CREATE INDEX outbox_by_timer ON fanline.outbox (timer) WHERE timer IS NOT NULL;
-- The rows that `fire_due` has yet to make ready for a claim.
CREATE INDEX outbox_unfired ON fanline.outbox (available_at)
    WHERE timer IS NOT NULL OR key IS NOT NULL AND seq IS NULL;

ALTER TABLE fanline.event_log ADD key text COLLATE "C", ADD seq bigint;
CREATE INDEX event_log_by_key ON fanline.event_log (key, seq) WHERE key IS NOT NULL;

ALTER TABLE fanline.dead_letters ADD key text COLLATE "C", ADD seq bigint;
CREATE INDEX dead_letters_by_key ON fanline.dead_letters (key, seq)
    WHERE key IS NOT NULL AND state = 'open';

-- The consumer has finished all that it is owed of the key, up to `seq`. It only shortens the
-- search for an unfinished event, so a row may be late or missing.
CREATE TABLE fanline.places (
    seq        bigint NOT NULL,
    moved_at   timestamptz NOT NULL DEFAULT now(),
    -- The row counts while this is the consumer's.
    generation integer NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, key)
) WITH (fillfactor = 70);

-- The numbers that workers have lately finished in turn, a JSON array for each batch. The newest
-- rows push the oldest out. They too only save a search.
CREATE TABLE fanline.finished_numbers (
    id         bigint GENERATED ALWAYS AS IDENTITY,
    generation integer NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    worker     text NOT NULL,
    numbers    text NOT NULL,
    PRIMARY KEY (consumer, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
ALTER TABLE fanline.finished_numbers ALTER numbers SET STORAGE EXTERNAL;

-- What a handler's held events wait at: a key, or else a value of its `per`. That is '' for a
-- handler without one, also if its events wait only for room in a worker.
CREATE TABLE fanline.gates (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Those that no worker has taken.
    events       bigint NOT NULL DEFAULT 0,
    -- When a worker is to look at it again. Null while it has no events.
    open_at      timestamptz,
    -- Since when it has had events or, for a key, this blocker.
    since        timestamptz NOT NULL DEFAULT now(),
    -- When the latest event was to start under the rate, and the time between two starts.
    last_slot    timestamptz,
    spacing      interval,
    -- The other side asked for a wait.
    paused_until timestamptz,
    -- The blocker's number, if all of the key's events before it are finished.
    blocker_seq  bigint,
    for_key      boolean NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    -- The handler's lowest event type.
    handler      text COLLATE "C" NOT NULL,
    value        text COLLATE "C" NOT NULL,
    -- Why more workers would not help, as of the last look. Null if they would.
    reason       text CHECK (reason IN ('key', 'rate', 'max_running', 'retry_after')),
    -- The id of the unfinished event that holds the key.
    blocker      text COLLATE "C",
    UNIQUE (consumer, for_key, value, handler)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
CREATE INDEX gates_by_time ON fanline.gates (consumer, handler, for_key, open_at)
    WHERE open_at IS NOT NULL;

-- Messages that may not run yet, and were acknowledged. A row stays until a worker has settled it.
CREATE TABLE fanline.held (
    id          bigint GENERATED ALWAYS AS IDENTITY,
    gate        bigint NOT NULL,
    -- Its place at the gate. For a key that is its number.
    rank        bigint NOT NULL,
    held_at     timestamptz NOT NULL DEFAULT now(),
    vip         boolean NOT NULL,
    -- A worker died while it had taken the row.
    redelivered boolean NOT NULL DEFAULT false,
    taken_by    text,
    consumer    text COLLATE "C" NOT NULL,
    event_type  text COLLATE "C" NOT NULL,
    event_id    text COLLATE "C" NOT NULL,
    headers     json NOT NULL,
    body        bytea NOT NULL,
    PRIMARY KEY (consumer, event_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);
CREATE INDEX held_in_line ON fanline.held (gate, rank, id) WHERE taken_by IS NULL;
CREATE INDEX held_taken ON fanline.held (gate, id) WHERE taken_by IS NOT NULL;

-- An operator's limits, which outrank the code's. A null leaves that limit as it is.
CREATE TABLE fanline.limit_overrides (
    consumer    text COLLATE "C" NOT NULL,
    -- Any of its event types, so that the row outlasts a change to the others.
    handler     text COLLATE "C" NOT NULL,
    -- Of `per`. It is '' for all values.
    value       text COLLATE "C" NOT NULL,
    rate        text,
    spacing     interval,
    max_running integer,
    set_by      text NOT NULL,
    set_at      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, handler, value)
);

-- Both as the code that was declared last has them. Workers go by their own code.
ALTER TABLE fanline.consumers
    ADD ordered boolean NOT NULL DEFAULT false,
    ADD limits json NOT NULL DEFAULT '[]';

-- The process of its heartbeat's connection, which tells a dead worker from a blocked one.
ALTER TABLE fanline.workers ADD backend integer;
