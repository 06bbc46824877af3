-- A function of its own, so that a claim which meets no target does not pay to set up the join.
CREATE OR REPLACE FUNCTION fanline.active_subscriptions()
RETURNS TABLE (of_consumer text, of_type text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT name, event_type FROM fanline.subscriptions
    JOIN fanline.consumers ON name = consumer AND retired_at IS NULL;
END
$$;

-- Who gets events of these types, as the relay's `Routes` in JSON. It is 'null' while a consumer's
-- exchange may be missing, since a publish to that would end the relay's channel.
CREATE OR REPLACE FUNCTION fanline.routes_of(types text[]) RETURNS text LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN bool_or(retry_tiers_ms = '{}' OR repair_until = 'infinity')
                         OR EXISTS (SELECT FROM fanline.replacements) THEN 'null'
               ELSE json_build_array(
                   coalesce(json_agg(json_build_array(consumer, event_type, pack_size, broadcast)), '[]'),
                   (SELECT count(*) FROM fanline.consumers WHERE broadcast AND retired_at IS NULL)
               )::text END
        FROM fanline.subscriptions JOIN fanline.consumers ON name = consumer
        WHERE retired_at IS NULL AND event_type IN (SELECT unnest(types)));
END
$$;
