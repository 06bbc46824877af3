-- The subscriptions to each source, by the type that the source knows.
CREATE OR REPLACE FUNCTION fanline.sourced_subscriptions()
RETURNS TABLE (label text, plain_type text, consumer text, since timestamptz, ordered boolean)
LANGUAGE sql STABLE AS $$
    SELECT label, plain_type, consumer, wanted.since, ordered
    FROM fanline.subscriptions wanted JOIN fanline.consumers ON name = consumer
    CROSS JOIN split_part(event_type, ' from ', 1) AS plain_type
    JOIN fanline.sources ON event_type = plain_type || ' from ' || label
    WHERE NOT starts_with(event_type, 'fanline.dead.')
$$;

-- A function of its own, so that the statement which stores each parcel is quick to plan and start.
CREATE OR REPLACE FUNCTION fanline.subscribed_among(of_label text, types text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(types) COLLATE "C" INTERSECT
                 SELECT plain_type FROM fanline.sourced_subscriptions() WHERE label = of_label);
END
$$;

CREATE OR REPLACE TRIGGER not_in_copy BEFORE UPDATE ON fanline.sources
EXECUTE FUNCTION fanline.refuse_in_copy();
