-- What is failing now, what caused an event, and erasure.

-- Since when the event has failed with this outcome and cause. Null in older rows.
ALTER TABLE fanline.attempts ADD cause_since timestamptz;

-- Retries that an operator has sent early or given up. Their copy in a retry queue must not run.
CREATE TABLE fanline.recalls (
    recalled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The `due` in that copy's `fanline-journey` header, which tells it from all others.
    due         float NOT NULL,
    consumer    text COLLATE "C" NOT NULL,
    event_id    text COLLATE "C" NOT NULL,
    action      text NOT NULL CHECK (action IN ('retry now', 'give up')),
    actor       text NOT NULL,
    PRIMARY KEY (consumer, event_id, due)
);

-- Events whose data was erased. A copy from the broker is dropped, and stored nowhere.
CREATE TABLE fanline.erased (
    erased_at timestamptz NOT NULL DEFAULT now(),
    event_id  text COLLATE "C" PRIMARY KEY,
    actor     text NOT NULL,
    -- Until then any erasure takes the event up again, with what the next two columns remember.
    finished  boolean NOT NULL DEFAULT false,
    -- The other services that have received it, and the consumers in which it has failed.
    services  text[] NOT NULL DEFAULT '{}',
    failed_in text[] NOT NULL DEFAULT '{}'
);
CREATE INDEX erased_unfinished ON fanline.erased (event_id) WHERE NOT finished;

-- Only a retry that waits longer than any retry queue has an entry, and no timer or delayed event.
CREATE INDEX outbox_retries ON fanline.outbox (target, available_at)
    WHERE headers ? 'fanline-journey';

-- Only an event that a handler emitted has an entry.
CREATE INDEX event_log_by_cause ON fanline.event_log (((headers ->> 'fanline-cause') COLLATE "C"))
    WHERE headers ? 'fanline-cause';
