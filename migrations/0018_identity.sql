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

-- A dump changes it wherever it is restored, also in its own database. A standby has its primary's.
-- It runs as its owner, so that every role gets the same answer where the function is restricted.
CREATE FUNCTION fanline.database_identity() RETURNS text LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cluster_id bigint := 0;
BEGIN
    IF has_function_privilege('pg_control_system()', 'EXECUTE') THEN
        cluster_id := (pg_control_system()).system_identifier;
    END IF;
    RETURN concat_ws('-', cluster_id, (SELECT oid FROM pg_database WHERE datname = current_database()),
                     to_regclass('fanline.installation')::oid);
END
$$;

-- A restore can happen under open connections, or behind a pooler. The error's class makes a process
-- reconnect, and it then compares identities with the broker.
CREATE FUNCTION fanline.refuse_in_copy() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT database FROM fanline.installation) <> fanline.database_identity() THEN
        RAISE cannot_connect_now USING MESSAGE =
            'The database was copied or restored, and has no broker yet. Run `fanline topology declare`.';
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER not_in_copy BEFORE INSERT ON fanline.event_log EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE TRIGGER not_in_copy BEFORE INSERT ON fanline.inbox EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE TRIGGER not_in_copy BEFORE INSERT ON fanline.workers EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE TRIGGER not_in_copy BEFORE INSERT ON fanline.held EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE TRIGGER not_in_copy BEFORE INSERT ON fanline.dead_letters EXECUTE FUNCTION fanline.refuse_in_copy();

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
