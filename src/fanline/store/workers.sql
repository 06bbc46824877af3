-- A worker of release 1 would send no reports, and give follow-ups other ids. It takes this error
-- for an outage, so it finishes what it runs and takes no more.
CREATE OR REPLACE FUNCTION fanline.refuse_old_worker() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE cannot_connect_now USING MESSAGE =
        'the schema is newer than this worker, so stop it and start one of the new release';
END
$$;
CREATE OR REPLACE TRIGGER refuse_old_worker BEFORE INSERT ON fanline.workers
    FOR EACH ROW WHEN (NEW.successes IS NOT NULL) EXECUTE FUNCTION fanline.refuse_old_worker();
