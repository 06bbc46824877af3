-- Adds distinct ids, given as a JSON array, and returns those that were there already. They go in
-- sorted, so that two workers with copies of the same events cannot deadlock. `other_types` has,
-- by id, the types that are not `of_type`.
CREATE OR REPLACE FUNCTION fanline.add_to_inbox(
    of_consumer text, id_list text, of_type text = NULL, other_types text = '{}'
) RETURNS SETOF text
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    types jsonb := nullif(other_types, '{}')::jsonb;
    ids text[] COLLATE "C" := ARRAY(
        SELECT id FROM json_array_elements_text(id_list::json) id ORDER BY id COLLATE "C");
BEGIN
    -- Repeats are rare, and ON CONFLICT searches the index twice for every row.
    INSERT INTO fanline.inbox (consumer, event_id, event_type)
    SELECT of_consumer, id, coalesce(types ->> id, of_type) FROM (SELECT unnest(ids) AS id) given;
EXCEPTION WHEN unique_violation THEN
    RETURN QUERY
    WITH added AS (
        INSERT INTO fanline.inbox (consumer, event_id, event_type)
        SELECT of_consumer, id, coalesce(types ->> id, of_type) FROM unnest(ids) id
        ON CONFLICT DO NOTHING RETURNING event_id
    )
    SELECT unnest(ids) EXCEPT ALL SELECT event_id FROM added;
END
$$;

-- What the guard of `open_batch` runs.
CREATE OR REPLACE FUNCTION fanline.refuse_commit() RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RAISE invalid_transaction_termination USING MESSAGE =
        'A transactional handler must not commit: fanline commits when the handler returns.';
END
$$;

-- The first statement of a handler's transaction: `add_to_inbox`, and a guard. While the cursor is
-- open a COMMIT has to run it, and so fails; after a ROLLBACK it is gone. A handler thus cannot end
-- the transaction unnoticed. The timeout frees the locks of a frozen worker, and the keepalives
-- those of one that is cut off. They are set here, since the session may be an ORM's.
CREATE OR REPLACE FUNCTION fanline.open_batch(
    of_consumer text, id_list text, of_type text, other_types text, idle_limit text
) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    unused text;  -- An assignment is quicker than PERFORM.
BEGIN
    unused := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    unused := set_config('tcp_keepalives_idle', '10', true);
    unused := set_config('tcp_keepalives_interval', '5', true);
    unused := set_config('tcp_keepalives_count', '3', true);
    EXECUTE 'DECLARE fanline_guard CURSOR WITH HOLD FOR SELECT fanline.refuse_commit()';
    RETURN QUERY SELECT fanline.add_to_inbox(of_consumer, id_list, of_type, other_types);
END
$$;
