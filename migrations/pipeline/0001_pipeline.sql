-- The way of an event: the outbox, the event log, and each consumer's state.
-- Ids are compared as bytes ("C"), which is faster and the same on every server.

CREATE FUNCTION fanline.uuid7() RETURNS text LANGUAGE sql VOLATILE AS $$
    SELECT (lpad(to_hex(floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0')
            || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid::text
$$;

-- `payload` is json and not jsonb, so that it reaches a handler as it was written.
CREATE TABLE fanline.outbox (
    id           bigint GENERATED ALWAYS AS IDENTITY,
    event_id     text COLLATE "C" NOT NULL DEFAULT fanline.uuid7()
                 CONSTRAINT event_id_is_1_to_128_bytes
                 CHECK (octet_length(event_id) BETWEEN 1 AND 128),
    event_type   text COLLATE "C" NOT NULL
                 CONSTRAINT event_type_is_1_to_255_bytes
                 CHECK (octet_length(event_type) BETWEEN 1 AND 255),
    payload      json NOT NULL DEFAULT '{}',
    occurred_at  timestamptz NOT NULL DEFAULT clock_timestamp()
                 CONSTRAINT occurred_at_is_in_years_1_to_9999
                 CHECK (occurred_at BETWEEN '0001-01-02Z' AND '9999-12-30Z'),
    target       text COLLATE "C",
    vip          boolean NOT NULL DEFAULT false,
    available_at timestamptz NOT NULL DEFAULT clock_timestamp()
                 CONSTRAINT available_at_is_in_years_1_to_9999
                 CHECK (available_at BETWEEN '0001-01-02Z' AND '9999-12-30Z'),
    -- AMQP headers with text values, such as traceparent.
    headers      jsonb
                 CONSTRAINT headers_are_an_object_of_at_most_8_kb
                 CHECK (jsonb_typeof(headers) = 'object' AND octet_length(headers::text) <= 8192),
    bytes        integer GENERATED ALWAYS AS (octet_length(payload::text)) STORED,
    -- The order in which the relay claims each lane.
    PRIMARY KEY (vip, available_at, id)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000,
    -- Giving pages back takes a lock that would stall the writers.
    vacuum_truncate = false
);

-- One row for each confirmed publish. A replay or a repair adds a row with the same event_id.
CREATE TABLE fanline.event_log (
    id           bigint NOT NULL,
    published_at timestamptz NOT NULL DEFAULT now(),
    occurred_at  timestamptz NOT NULL,
    bytes        integer NOT NULL,
    vip          boolean NOT NULL,
    event_id     text COLLATE "C" NOT NULL,
    event_type   text COLLATE "C" NOT NULL,
    target       text COLLATE "C",
    payload      json NOT NULL,
    headers      jsonb,
    PRIMARY KEY (published_at, id)
);
CREATE INDEX event_log_by_event ON fanline.event_log (event_id);

CREATE INDEX outbox_referenced ON fanline.outbox (id) WHERE bytes > 1048576;
CREATE INDEX event_log_referenced ON fanline.event_log (id) WHERE bytes > 1048576;

CREATE TABLE fanline.consumers (
    name                text COLLATE "C" PRIMARY KEY,
    retry_tiers_ms      bigint[] NOT NULL,
    importance          text NOT NULL DEFAULT 'high',
    -- False if it handles only events that name it as their target, such as its own jobs.
    broadcast           boolean NOT NULL DEFAULT true,
    retired_at          timestamptz,
    paused_at           timestamptz,
    paused_by           text,
    -- Held back in favour of a protected consumer's backlog. It lapses unless it is renewed.
    shed_until          timestamptz,
    -- Null: the breaker is closed. In the future: open. In the past: half-open.
    breaker_open_until  timestamptz,
    breaker_opened_at   timestamptz,
    breaker_error       text,
    -- Failed probes in a row. The open spell grows with it.
    breaker_probes      integer NOT NULL DEFAULT 0,
    -- Raising it makes the workers disregard their `processed:` keys in Redis.
    generation          integer NOT NULL DEFAULT 0,
    -- What was published up to this time may have missed a queue; the relay resends it.
    -- It is 'infinity' while the queue is still being declared.
    repair_until        timestamptz
);

CREATE TABLE fanline.subscriptions (
    consumer   text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    event_type text COLLATE "C" NOT NULL,
    since      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, event_type)
);

-- The authority on what is done.
CREATE TABLE fanline.inbox (
    done_at   timestamptz NOT NULL DEFAULT now(),
    discarded boolean NOT NULL DEFAULT false,
    consumer  text COLLATE "C" NOT NULL,
    event_id  text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, event_id)
);

-- A redelivered event is marked while it runs. A mark that stays means that its process died.
CREATE TABLE fanline.crash_marks (
    consumer  text COLLATE "C" NOT NULL,
    event_id  text COLLATE "C" NOT NULL,
    worker    text NOT NULL,
    marked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, event_id, worker)
);

-- Each worker rewrites its row every second.
CREATE TABLE fanline.workers (
    id         text PRIMARY KEY,
    consumer   text COLLATE "C" NOT NULL,
    host       text NOT NULL,
    pid        integer NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at    timestamptz NOT NULL DEFAULT now(),
    -- Deliveries that it has not acknowledged, which a queue's depth leaves out.
    in_flight  integer NOT NULL,
    -- Its part of the breaker's window.
    successes  integer NOT NULL,
    outages    integer NOT NULL
) WITH (fillfactor = 50);

-- Deliveries by outcome, summed over all workers. A killed worker loses its last second.
CREATE TABLE fanline.outcome_counts (
    consumer text COLLATE "C" NOT NULL,
    outcome  text NOT NULL,
    count    bigint NOT NULL,
    PRIMARY KEY (consumer, outcome)
) WITH (fillfactor = 50);
