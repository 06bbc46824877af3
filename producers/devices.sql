-- With devices.py, all that writes `devices`.

CREATE OR REPLACE FUNCTION fanline.max_devices_per_user() RETURNS integer LANGUAGE sql IMMUTABLE
RETURN 100;

-- The verdict is 'created', or 'renewed' if the user had that address already.
CREATE OR REPLACE FUNCTION fanline.register_device(
    user_id bigint, provider text, address text, options jsonb, keep_options boolean DEFAULT false,
    OUT device_id bigint, OUT verdict text
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    most integer := fanline.max_devices_per_user();
BEGIN
    PERFORM fanline.require_user(user_id);
    -- Registrations take turns for each user, and all of them with an import, so the limit holds.
    PERFORM pg_advisory_xact_lock_shared(hashtext('fanline'), hashtext('import devices'));
    PERFORM pg_advisory_xact_lock(hashtext('fanline devices'), hashint8(user_id));

    UPDATE fanline.devices d
    SET options = CASE WHEN keep_options THEN d.options ELSE options END,
        registered_at = clock_timestamp(), disabled_at = NULL, disabled_reason = NULL
    WHERE d.user_id = user_id AND d.provider = provider AND d.address = address
    RETURNING d.id, 'renewed' INTO device_id, verdict;
    IF FOUND THEN RETURN; END IF;

    IF (SELECT count(*) FROM fanline.devices d WHERE d.user_id = user_id) >= most THEN
        DELETE FROM fanline.devices WHERE id = (
            SELECT d.id FROM fanline.devices d
            WHERE d.user_id = user_id AND d.disabled_at IS NOT NULL ORDER BY d.disabled_at LIMIT 1);
        IF NOT FOUND THEN
            PERFORM fanline.refuse(409, format(
                'User %s has %s devices, the limit. Delete one first.', user_id, most));
        END IF;
    END IF;
    INSERT INTO fanline.devices (user_id, provider, address, options)
    VALUES (user_id, provider, address, options)
    RETURNING id, 'created' INTO device_id, verdict;
END
$$;

-- Returns only the rows that it left out. A row's number is its place in the arrays, from 1.
CREATE OR REPLACE FUNCTION fanline.import_devices(
    user_ids bigint[], providers text[], addresses text[], options jsonb[]
) RETURNS TABLE (row_number bigint, verdict text) LANGUAGE sql SET jit = off AS $$
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('import devices'));

    WITH given AS (
        SELECT g.*,
               min(g.n) OVER (PARTITION BY g.user_id, g.provider, g.address COLLATE "C") AS first,
               (SELECT u.erased_at FROM fanline.users u WHERE u.id = g.user_id) IS NOT NULL
                   AS erased,
               (SELECT d.id FROM fanline.devices d
                WHERE (d.user_id, d.provider, d.address) = (g.user_id, g.provider, g.address)
               ) IS NOT NULL AS known
        FROM unnest(user_ids, providers, addresses, import_devices.options)
             WITH ORDINALITY AS g (user_id, provider, address, options, n)
    ), placed AS (
        -- Its place among the user's devices. A repeated row shares that of the first.
        SELECT g.*,
               (SELECT count(*) FROM fanline.devices d WHERE d.user_id = g.user_id)
               + dense_rank() OVER (PARTITION BY g.user_id, g.known ORDER BY g.first) AS place
        FROM given g
    ), judged AS (
        SELECT p.*, CASE
            WHEN p.erased THEN 'the user is erased'
            WHEN p.known THEN 'duplicate'
            WHEN p.place > fanline.max_devices_per_user()
                THEN format('too many devices: a user may have %s', fanline.max_devices_per_user())
            WHEN p.n > p.first THEN 'duplicate'
        END AS verdict
        FROM placed p
    ), added AS (
        INSERT INTO fanline.devices (user_id, provider, address, options)
        SELECT j.user_id, j.provider, j.address, coalesce(j.options, '{}')
        FROM judged j WHERE j.verdict IS NULL ORDER BY j.n
    )
    SELECT j.n, j.verdict FROM judged j WHERE j.verdict IS NOT NULL ORDER BY j.n
$$;

CREATE OR REPLACE FUNCTION fanline.delete_devices_of(user_id bigint) RETURNS void LANGUAGE sql AS $$
    DELETE FROM fanline.devices d WHERE d.user_id = delete_devices_of.user_id
$$;

-- A registration after `gone_at` is newer than the provider's word, and stands.
CREATE OR REPLACE FUNCTION fanline.disable_devices(ids bigint[], reasons text[], gone_at timestamptz[])
RETURNS void LANGUAGE sql AS $$
    UPDATE fanline.devices d SET disabled_at = now(), disabled_reason = gone.reason
    FROM (
        SELECT known.id, g.reason
        FROM unnest(ids, reasons, gone_at) AS g (id, reason, at)
        JOIN fanline.devices known USING (id)
        WHERE known.disabled_at IS NULL AND known.registered_at <= g.at
        ORDER BY known.id FOR UPDATE OF known
    ) gone
    WHERE d.id = gone.id
$$;
