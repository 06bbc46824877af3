-- A transaction that sets `fanline.trace` passes its trace on to every event that it inserts.
ALTER TABLE fanline.outbox
    ALTER headers SET DEFAULT nullif(current_setting('fanline.trace', true), '')::jsonb;

-- The webhook's alerts, from when their condition is first seen until their end has been told.
CREATE TABLE fanline.alerts (
    name     text COLLATE "C" NOT NULL,
    -- A consumer's or a job's name, or empty.
    subject  text COLLATE "C" NOT NULL,
    summary  text NOT NULL,
    error    text NOT NULL,
    since    timestamptz NOT NULL DEFAULT now(),
    -- Whether the condition has lasted as long as its rule asks.
    fired    boolean NOT NULL,
    told_at  timestamptz,
    ended_at timestamptz,
    PRIMARY KEY (name, subject)
);
