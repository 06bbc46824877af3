CREATE OR REPLACE FUNCTION fanline.shedding_level() RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT coalesce(max(level), 0) FROM fanline.shedding WHERE until > now()
$$;
