-- What the monitor records and decides, and how far each rewind has come.

-- The last hour. The columns are those of `fanline.store.samples.Sample`.
CREATE TABLE fanline.samples (
    at        timestamptz PRIMARY KEY DEFAULT now(),
    outbox    bigint NOT NULL,
    level     smallint NOT NULL,
    consumers jsonb NOT NULL
);

-- One row. Past `until` the level counts as 0, so a hold lapses unless a monitor renews it.
CREATE TABLE fanline.shedding (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    level    smallint NOT NULL DEFAULT 0,
    until    timestamptz NOT NULL DEFAULT '-infinity'
);
INSERT INTO fanline.shedding DEFAULT VALUES;

-- A row lasts until its rewind has finished.
CREATE TABLE fanline.rewinds (
    consumer   text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    -- The options as they were given, since `--since 2h` means another time on each run.
    request    text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    until      timestamptz NOT NULL,
    -- The key of the last row of the event log that it has dealt with.
    after_at   timestamptz NOT NULL,
    after_id   bigint NOT NULL DEFAULT 0,
    sent       bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (consumer, request)
);
