-- A dump changes it wherever it is restored, also in its own database. A standby has its primary's.
-- It runs as its owner, so that every role gets the same answer where the function is restricted.
CREATE OR REPLACE FUNCTION fanline.database_identity() RETURNS text LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cluster_id bigint := 0;
    -- A session cannot leave its database, and every batch asks.
    place text := nullif(current_setting('fanline.database', true), '');
BEGIN
    IF place IS NULL THEN
        IF has_function_privilege('pg_control_system()', 'EXECUTE') THEN
            cluster_id := (pg_control_system()).system_identifier;
        END IF;
        place := set_config('fanline.database', concat_ws(
            '-', cluster_id, (SELECT oid FROM pg_database WHERE datname = current_database())), false);
    END IF;
    RETURN concat_ws('-', place, to_regclass('fanline.installation')::oid);
END
$$;

-- A restore can happen under open connections, or behind a pooler. The error's class makes a process
-- reconnect, and it then compares identities with the broker.
CREATE OR REPLACE FUNCTION fanline.refuse_in_copy() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT database FROM fanline.installation) <> fanline.database_identity() THEN
        RAISE cannot_connect_now USING MESSAGE =
            'The database was copied or restored, and has no broker yet. Run `fanline topology declare`.';
    END IF;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.event_log
EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.inbox
EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.workers
EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.held
EXECUTE FUNCTION fanline.refuse_in_copy();
CREATE OR REPLACE TRIGGER not_in_copy BEFORE INSERT ON fanline.dead_letters
EXECUTE FUNCTION fanline.refuse_in_copy();
