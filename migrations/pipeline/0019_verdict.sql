-- Which processes run, how long handlers take, and what the charts of the last day show.

-- Each relay, archiver and scheduler rewrites its row every few seconds. A worker has `workers`,
-- and leaves a row here as it stops.
CREATE TABLE fanline.processes (
    role    text COLLATE "C" NOT NULL,
    host    text NOT NULL,
    pid     integer NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now(),
    stopped boolean NOT NULL,
    PRIMARY KEY (role, host, pid)
) WITH (fillfactor = 50);

ALTER TABLE fanline.workers
    -- For each event type, the `breakers.handler` of its handler.
    ADD handlers json,
    -- Those of its handlers' retry rules.
    ADD delays_ms bigint[];

-- Calls of handlers, and the time that they took. Only the sums over a consumer's rows have meaning.
ALTER TABLE fanline.outcome_counts
    ADD calls bigint NOT NULL DEFAULT 0,
    ADD seconds double precision NOT NULL DEFAULT 0;

-- The last day, folded from `samples`. `point` is a `fanline.store.samples.Point`.
CREATE TABLE fanline.day_points (
    at    timestamptz PRIMARY KEY,
    point json NOT NULL
);

-- What happened to a consumer in the last day.
CREATE TABLE fanline.marks (
    id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at    timestamptz NOT NULL DEFAULT now(),
    -- The name that the consumer had, as in the samples of that time.
    chart text COLLATE "C" NOT NULL,
    kind  text NOT NULL CHECK (kind IN ('pause', 'resume', 'version')),
    text  text NOT NULL
);
