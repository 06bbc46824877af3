-- Letters of messages that are not fanline's, and groups whose label is true of all their letters.

ALTER TABLE fanline.dead_letters
    -- A foreign message's AMQP properties, byte for byte. Null in the letter of an event.
    ADD wire bytea,
    -- The queue that it died in, if it names one.
    ADD queue text COLLATE "C",
    -- The dead-letter queue that it was taken from. Null if an intake set it aside.
    ADD archived_from text COLLATE "C",
    -- The way back to an intake. All others return through the default exchange.
    ADD exchange text,
    ADD routing_key bytea,
    -- A digest of what was last replayed. A foreign message carries no header to know it by.
    ADD likeness text COLLATE "C",
    DROP group_id;
ALTER TABLE fanline.dead_letters
    ADD group_id text COLLATE "C" GENERATED ALWAYS AS (left(md5(
        coalesce(consumer, '') || ' ' || error_type || ' ' || place
        || CASE WHEN wire IS NULL THEN '' ELSE ' ' || coalesce(event_type, '') END), 10)) STORED,
    -- The error without what differs from event to event: quoted values, and words with a digit
    -- or an @. A quote at the very start is kept, since that is a KeyError's key.
    ADD pattern text COLLATE "C" GENERATED ALWAYS AS (left(regexp_replace(regexp_replace(
        left(error, 600) COLLATE "C", '([ =(\[{])(''[^'']*''|"[^"]*")', '\1…', 'g'),
        '[\w.+-]*[0-9@]([\w.+@-]*\w)?', '…', 'g'), 200)) STORED;
CREATE INDEX dead_letters_by_likeness ON fanline.dead_letters (likeness)
    WHERE likeness IS NOT NULL AND state = 'replayed';
CREATE INDEX dead_letters_back_again ON fanline.dead_letters (replay_id)
    WHERE likeness IS NOT NULL AND state <> 'replayed';

-- The text of an error filter may be somebody's personal data.
UPDATE fanline.dead_letter_actions SET selection = regexp_replace(selection, '\merror=.*', 'error=…')
WHERE selection ~ '\merror=';
