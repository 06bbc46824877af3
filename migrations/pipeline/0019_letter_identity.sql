-- A letter for each consumer, event id and type, and a stamp that tells which letters were counted.

ALTER TABLE fanline.dead_letters
    -- When it came, or last changed its state, id or type. Null in rows that release 1 wrote.
    ADD changed_at timestamptz,
    -- The id under which it last died, if an edit has given it another.
    ADD former_event_id text COLLATE "C";

DROP INDEX fanline.dead_letters_by_event;
CREATE UNIQUE INDEX dead_letters_by_event ON fanline.dead_letters (event_id, consumer, event_type)
    NULLS NOT DISTINCT WHERE event_id IS NOT NULL;

-- Events that a person took from a consumer, where the inbox cannot say so because it has one row
-- for an id: the letter got another id or type, or was discarded and shares its id. They are
-- accounted for, and a copy that dies makes no new letter.
CREATE TABLE fanline.withdrawn (
    withdrawn_at timestamptz NOT NULL DEFAULT now(),
    consumer     text COLLATE "C" NOT NULL,
    event_id     text COLLATE "C" NOT NULL,
    event_type   text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, event_id, event_type)
);
INSERT INTO fanline.withdrawn (consumer, event_id, event_type)
SELECT DISTINCT consumer, event_id, log.event_type
FROM fanline.dead_letters letter, LATERAL (
    SELECT event_type FROM fanline.event_log WHERE event_id = letter.event_id OFFSET 0) log
WHERE original_body IS NOT NULL AND consumer IS NOT NULL AND log.event_type <> letter.event_type;
