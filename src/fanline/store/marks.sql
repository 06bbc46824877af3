-- The writer of `marks`. They come from triggers, so no way to pause or to deploy is left out.

-- A consumer's latest version stays, since it tells whether the next worker's is new.
CREATE OR REPLACE FUNCTION fanline.add_mark(of_consumer text, of_kind text, words text)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO fanline.marks (chart, kind, text) VALUES (of_consumer, of_kind, words);
    DELETE FROM fanline.marks WHERE id = ANY(ARRAY(
        SELECT id FROM fanline.marks
        WHERE (at < now() - interval '1 day' OR id <= (SELECT max(id) - 1000 FROM fanline.marks))
          AND id NOT IN (SELECT max(id) FROM fanline.marks WHERE kind = 'version' GROUP BY chart)
        FOR UPDATE SKIP LOCKED));
$$;

CREATE OR REPLACE FUNCTION fanline.mark_pause() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.paused_at IS NULL THEN
        PERFORM fanline.add_mark(NEW.name, 'resume', 'Resumed');
    ELSE
        PERFORM fanline.add_mark(NEW.name, 'pause', concat_ws(' by ', 'Paused', NEW.paused_by));
    END IF;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER mark_pause AFTER UPDATE OF paused_at ON fanline.consumers
    FOR EACH ROW WHEN ((OLD.paused_at IS NULL) <> (NEW.paused_at IS NULL))
    EXECUTE FUNCTION fanline.mark_pause();

-- In a rolling upgrade, one more worker of either version is no news.
CREATE OR REPLACE FUNCTION fanline.mark_version() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    words text := format('Workers of version %s started', NEW.version);
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('fanline'), hashtext('marks'));
    IF words IS DISTINCT FROM (
        SELECT text FROM fanline.marks WHERE chart = NEW.consumer AND kind = 'version'
        ORDER BY id DESC LIMIT 1
    ) AND NOT EXISTS (
        SELECT FROM fanline.workers WHERE consumer = NEW.consumer AND version = NEW.version
          AND id <> NEW.id AND seen_at > now() - interval '5 seconds'
    ) THEN
        PERFORM fanline.add_mark(NEW.consumer, 'version', words);
    END IF;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER mark_version AFTER INSERT ON fanline.workers
    FOR EACH ROW WHEN (NEW.version IS NOT NULL) EXECUTE FUNCTION fanline.mark_version();
