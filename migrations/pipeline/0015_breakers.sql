-- A breaker for each handler, and what else the worker keeps: marks, types, follow-up ids.

-- `state` is a `BreakerState`. Each worker merges it with its own, so a lost update mends itself.
CREATE TABLE fanline.breakers (
    consumer text COLLATE "C" NOT NULL REFERENCES fanline.consumers ON DELETE CASCADE,
    -- The handler's first event type, which outlasts a new name for its function.
    handler  text COLLATE "C" NOT NULL,
    state    json NOT NULL,
    PRIMARY KEY (consumer, handler)
) WITH (fillfactor = 50);

ALTER TABLE fanline.consumers
    ADD breaker_reset_at timestamptz,
    -- Until then all its handlers rest, and its breaker shows as open.
    ADD drill_until timestamptz,
    -- A follow-up's id names the consumer, unless its cause is older than this.
    ADD scoped_ids_since timestamptz DEFAULT now();
ALTER TABLE fanline.consumers ALTER scoped_ids_since DROP DEFAULT;

-- Nothing else was in flight, so no other event can have killed the process.
ALTER TABLE fanline.crash_marks ADD alone boolean NOT NULL DEFAULT false;

-- Only a worker of release 1 writes these two. It would send no reports and give follow-ups
-- other ids. It takes this error for an outage, so it finishes what it runs and takes no more.
ALTER TABLE fanline.workers ALTER successes DROP NOT NULL, ALTER outages DROP NOT NULL;
