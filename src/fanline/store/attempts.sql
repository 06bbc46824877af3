-- An error without the words that differ from event to event: ids, amounts and addresses.
-- A status such as `HTTP 503` stays, since another status is another cause.
CREATE OR REPLACE FUNCTION fanline.cause_of_failure(error text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(CASE
        WHEN place > 1 AND word ~ '[0-9@]' AND NOT (
            word ~ '^\W?[45][0-9][0-9]\W?$' AND error ~* '(http|status|smtp|error)\W+[45][0-9][0-9]\M')
        THEN '…' ELSE word END, ' ' ORDER BY place)
    FROM string_to_table(error, ' ') WITH ORDINALITY AS words (word, place)
$$;
