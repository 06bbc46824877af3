-- Takes a JSON array of [id, due], and returns the indexes of the copies that are to be dropped.
-- An event that was running when it was given up may have a newer retry than the recalled one.
CREATE OR REPLACE FUNCTION fanline.void_copies(of_consumer text, copy_list text) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT place - 1 FROM (
        SELECT place, (copy ->> 0) COLLATE "C" AS id, (copy ->> 1)::float AS due_at
        FROM json_array_elements(copy_list::json) WITH ORDINALITY AS copies (copy, place) OFFSET 0) given
    WHERE EXISTS (
        SELECT FROM fanline.erased WHERE event_id = given.id
        UNION ALL
        SELECT FROM fanline.recalls WHERE consumer = of_consumer AND event_id = given.id AND (
            due = due_at OR due_at IS NOT NULL AND action = 'give up' AND EXISTS (
                SELECT FROM fanline.dead_letters WHERE event_id = given.id
                AND (consumer = of_consumer AND state = 'open' AND reason = 'given_up') IS TRUE OFFSET 0))
        OFFSET 0);
END
$$;
