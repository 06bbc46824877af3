-- Which installation this database is, and what a take-over of the broker has set aside.

-- It is empty until the database first meets a broker, so copies of a migrated template each become
-- an installation of their own.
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
