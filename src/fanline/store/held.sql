-- By index, or a plan made for an empty table would scan a full one every second.
CREATE OR REPLACE FUNCTION fanline.held_types(of_consumer text) RETURNS text[]
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT event_type FROM fanline.subscriptions wanted
        WHERE consumer = of_consumer AND EXISTS (
            SELECT FROM fanline.held
            WHERE consumer = of_consumer AND event_type = wanted.event_type OFFSET 0));
END
$$;
