-- An error without the words that differ from event to event: ids, amounts and addresses.
-- A status such as `HTTP 503` stays, since another status is another cause.
CREATE OR REPLACE FUNCTION fanline.cause_of_failure(error text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(CASE
        WHEN place = 1 OR word !~ '[0-9@]' THEN word
        WHEN word ~ '^\W?[45][0-9][0-9]\W?$' AND words[place - 1] ~* '(http|status|smtp|code|error)\W*$'
        THEN word ELSE '…' END, ' ' ORDER BY place)
    FROM string_to_array(error COLLATE "C", ' ') AS words, unnest(words) WITH ORDINALITY AS split (word, place)
$$;
