-- Takes one element for each event. Rows are locked in sorted order, so relays cannot deadlock.
CREATE OR REPLACE FUNCTION fanline.count_unsubscribed(types text[]) RETURNS void LANGUAGE sql AS $$
    INSERT INTO fanline.unsubscribed AS known
    SELECT type, count(*), now(), now() FROM unnest(types) type GROUP BY 1 ORDER BY 1
    ON CONFLICT (event_type) DO UPDATE
    SET events = known.events + excluded.events,
        first_at = least(known.first_at, now()), last_at = greatest(known.last_at, now())
$$;
