-- A function of its own, so that a claim which meets no target does not pay to set up the join.
CREATE OR REPLACE FUNCTION fanline.active_subscriptions()
RETURNS TABLE (of_consumer text, of_type text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT name, event_type FROM fanline.subscriptions
    JOIN fanline.consumers ON name = consumer AND retired_at IS NULL;
END
$$;
