-- Events that nobody subscribes to, and a claim that passes over what the broker refuses.

-- What was published of a type while it had no subscriber. The row goes when it gets one.
CREATE TABLE fanline.unsubscribed (
    event_type text COLLATE "C" PRIMARY KEY,
    events     bigint NOT NULL,
    -- The `published_at` of the first and the last.
    first_at   timestamptz NOT NULL,
    last_at    timestamptz NOT NULL
) WITH (fillfactor = 50);
